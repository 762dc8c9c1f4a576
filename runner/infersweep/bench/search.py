"""Times and scores a search's candidates for a backend. It never sees the scored examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Self, TypeVar

from infersweep.backend import Request
from infersweep.backend.targets import Target
from infersweep.base import stats
from infersweep.base.stats import Interval
from infersweep.bench.scopes import scope_of
from infersweep.serving.tensors import Arrays, Session, Shapes, TensorSpec, feed_for, read_arrays
from infersweep.serving.timing import Regimen, drive
from infersweep.tasks.base import Task
from infersweep.workers.isolation import isolated

_CAUTION = 2
"""Scales the estimated loss, since the model was often trained on the calibration examples."""
_LOOKS = (32, 64, 128, 256)
_HOPELESS = 4
"""A candidate is dropped early once its loss is this many times what the goal allows."""
_ROUND_SECONDS, _PAIRED_SECONDS, _PAIRED_ROUNDS = 0.4, 0.02, 20
T = TypeVar("T")


class Estimate(NamedTuple):
    retention: float
    meets_goal: bool
    examples: int
    """How many it ran on. A hopeless candidate is dropped before it has seen them all."""


def feeds(folder: Path, inputs: Mapping[str, TensorSpec]) -> Iterator[Arrays]:
    """Reads the artifact of `request.calibration`, one call's inputs at a time."""
    return (feed_for(inputs, read_arrays(file)) for file in sorted(folder.glob("*.npz")))


@dataclass(frozen=True)
class Evaluator:
    """Each method runs its artifacts in a forked process, so a crash costs only one candidate."""

    target: Target
    task: Task
    shapes: Shapes
    min_retention: float
    on_examples: bool
    """Whether to time the calibration examples as they are, and not the job's shape."""

    @classmethod
    def of(cls, request: Request) -> Self:
        goal, scope = request.manifest.goal.min_retention, scope_of(request.manifest)
        return cls(request.target, request.task, request.shapes, goal, scope.times_examples)

    def outputs(self, artifact: Path, calibration: Path) -> list[Arrays]:
        return isolated(lambda: list(self._run(artifact, calibration)))

    def estimate(self, artifact: Path, calibration: Path, reference: Sequence[Arrays]) -> Estimate:
        def work() -> Estimate:
            calls, allowed = list[tuple[Arrays, Arrays]](), 1 - self.min_retention
            for pair in zip(self._run(artifact, calibration), reference, strict=True):
                calls.append(pair)
                if len(calls) == len(reference) or len(calls) in _LOOKS:
                    loss = _CAUTION * self.task.expected_loss(calls)
                    if loss > allowed * max(_HOPELESS, len(reference) / len(calls)):
                        break
            return Estimate(max(0, 1 - loss), loss <= allowed, len(calls))

        return isolated(work)

    def allows(self, calls: Sequence[tuple[Arrays, Arrays]]) -> bool:
        """Whether outputs that differ so from the reference's are likely to meet the goal."""
        return _CAUTION * self.task.expected_loss(calls) <= 1 - self.min_retention

    def seconds(self, artifacts: Sequence[Path], calibration: Path, rounds: int = 1) -> list[float]:
        """The latency of each artifact. They take turns, each in a process of its own."""
        timers = [partial(self._time, artifact, calibration) for artifact in artifacts]
        medians = [[isolated(timer) for timer in timers] for _ in range(rounds)]
        return [median(own) for own in zip(*medians, strict=True)]

    def in_turns(self, artifacts: Sequence[Path], measure: Callable[[Any], T]) -> list[list[T]]:
        """Calls `measure` on each artifact's session by turns, so that drift affects all alike."""

        def work() -> list[list[T]]:
            sessions = [self.target.open(artifact) for artifact in artifacts]
            rounds = [list(map(measure, sessions)) for _ in range(_PAIRED_ROUNDS + 1)]
            return [list(own) for own in zip(*rounds[1:], strict=True)]  # the first warms up

        return isolated(work)

    def speedup(self, artifact: Path, reference: Path, samples: Sequence[Arrays]) -> Interval:
        """The speedup of `artifact` over `reference`, with one call on each sample."""
        time = partial(self._drive, samples, _PAIRED_SECONDS, 0)
        return stats.speedup(*self.in_turns([artifact, reference], time))

    def _run(self, artifact: Path, calibration: Path) -> Iterator[Arrays]:
        session = self.target.open(artifact)
        return map(session.run, feeds(calibration, session.inputs))

    def _time(self, artifact: Path, calibration: Path) -> float:
        session, samples = self.target.open(artifact), self.task.timed_samples(self.shapes)
        if self.on_examples:
            samples = list(islice(feeds(calibration, session.inputs), 8))
        return median(self._drive(samples, _ROUND_SECONDS, _ROUND_SECONDS / 2, session))

    def _drive(
        self, samples: Sequence[Arrays], seconds: float, settling: float, session: Session
    ) -> list[float]:
        inputs = [feed_for(session.inputs, sample) for sample in samples]
        regimen = Regimen(self.target.cores, seconds, 5 if settling else 3, None, settling)
        return drive(lambda: list(map(session.run, inputs)), regimen)[0]
