"""The core's timing and scoring, as a search gets them. It never sees the scored examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

from infersweep.bench.sessions import open_session
from infersweep.plan.calibration import feeds
from infersweep.serving.tensors import Arrays, Loader, Shapes, feed_for
from infersweep.serving.timing import start, time_calls
from infersweep.tasks.base import Task
from infersweep.workers.isolation import isolated

_CAUTION = 2
"""Calibration examples are often ones that the model was trained on, and is too sure of."""
_LOOKS = (32, 64, 128, 256)
_HOPELESS = 4
"""A candidate that has lost so many times what the goal allows is dropped at the next look."""
_ROUND_SECONDS = 0.4


@dataclass(frozen=True)
class Estimate:
    retention: float
    meets_goal: bool
    examples: int
    """Fewer than all, if it was dropped early."""


@dataclass(frozen=True)
class Judge:
    """Each method runs its artifact in a fork, so a crash costs one candidate."""

    task: Task
    shapes: Shapes
    cores: tuple[int, ...]
    min_retention: float
    on_examples: bool
    """Whether to time the calibration examples as they are, and not the job's shape."""

    def outputs(self, loader: Loader, artifact: Path, calibration: Path) -> list[Arrays]:
        return isolated(lambda: list(self._run(loader, artifact, calibration)))

    def estimate(
        self, loader: Loader, artifact: Path, calibration: Path, reference: Sequence[Arrays]
    ) -> Estimate:
        def work() -> Estimate:
            calls, allowed = list[tuple[Arrays, Arrays]](), 1 - self.min_retention
            for pair in zip(self._run(loader, artifact, calibration), reference, strict=True):
                calls.append(pair)
                if len(calls) == len(reference) or len(calls) in _LOOKS:
                    loss = _CAUTION * self.task.expected_loss(calls)
                    if loss > allowed * max(_HOPELESS, len(reference) / len(calls)):
                        break
            return Estimate(max(0, 1 - loss), loss <= allowed, len(calls))

        return isolated(work)

    def seconds(
        self, loader: Loader, artifacts: Sequence[Path], calibration: Path, rounds: int = 1
    ) -> list[float]:
        """Of one call of each, timed in turns."""
        timers = [partial(self._time, loader, artifact, calibration) for artifact in artifacts]
        medians = [[isolated(timer) for timer in timers] for _ in range(rounds)]
        return [median(own) for own in zip(*medians, strict=True)]

    def _run(self, loader: Loader, artifact: Path, calibration: Path) -> Iterator[Arrays]:
        session = open_session(loader, artifact, self.cores)
        return map(session.run, feeds(calibration, session.inputs))

    def _time(self, loader: Loader, artifact: Path, calibration: Path) -> float:
        session = open_session(loader, artifact, self.cores)
        if self.on_examples:
            inputs = list(islice(feeds(calibration, session.inputs), 8))
        else:
            inputs = [feed_for(session.inputs, one) for one in self.task.timed_samples(self.shapes)]

        def call() -> object:
            return [session.run(feed) for feed in inputs]

        start(call, self.cores, _ROUND_SECONDS / 2)
        return median(time_calls(call, _ROUND_SECONDS, at_least=5))
