"""The default scope, which times one call of the model. The other scopes override its methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from infersweep.backend.targets import Metered
from infersweep.base.stats import Rounds
from infersweep.bench.recordings import VARIES, record
from infersweep.manifest import DEFAULT_SCOPE, Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.pipeline import Setup
from infersweep.serving.tensors import Arrays, Shape, Shapes, feed_for
from infersweep.serving.timing import Regimen
from infersweep.tasks import task_for
from infersweep.tasks.base import Examples, Task
from infersweep.tasks.comparator import mismatch

Curves = dict[str, list[tuple[int, float]]]


@dataclass(frozen=True)
class Probe:
    """A loaded model that has just run the task's samples."""

    run: Callable[[Arrays], Arrays]
    task: Task
    shapes: Shapes
    fixed: bool
    """Whether its artifact takes only these shapes."""
    samples: Sequence[Arrays]
    outputs: Sequence[Arrays]


@dataclass(frozen=True)
class RoundPart:
    """What a worker needs to time one job in one round."""

    number: int
    shapes: Shapes
    gears: Sequence[Shapes]
    regimen: Regimen
    setup: Setup
    examples: Sequence[Any]


@dataclass(frozen=True)
class Scope:
    """Says what one timed call is, how it is checked, and what is recorded of it."""

    name: str = DEFAULT_SCOPE
    serves: ClassVar[bool] = True
    """Whether its artifacts give answers, and so are scored and can be exported."""
    times_examples: ClassVar[bool] = False
    """Whether a timed call takes raw examples through the task's pipeline."""

    def task(self, source: Source, model: Model, dataset: Dataset) -> Task:
        return task_for(source, model, dataset)

    def contender_dims(self, task: Task, shapes: Shapes) -> tuple[Shape, ...] | None:
        """The `dynamic_dims` that `contenders=true` uses if the user gave none."""
        return None

    def timed_shapes(self, shapes: Shapes, gears: Sequence[Shapes]) -> Sequence[Shapes]:
        return (shapes,)

    def timed_examples(self, task: Task, shapes: Shapes, examples: Examples | None) -> list[Any]:
        return []

    def check(self, out: Path, probe: Probe) -> None:
        """Records what padding does to the outputs, and whether they vary from call to call."""
        if unpadded := probe.task.unpadded_sample(probe.shapes):
            outputs = probe.outputs[-1] if probe.fixed else probe.run(unpadded)
            record(out, outputs, padded=probe.fixed)
        if mismatch([(probe.run(probe.samples[0]), probe.outputs[0])], probe.task.tolerance):
            (out / VARIES).touch()

    def checked_curves(self, outputs: Sequence[Arrays]) -> Curves:
        return {}

    def timed_curves(self, rounds: Rounds) -> Curves:
        return {}

    def time(self, session: Metered, task: Task, part: RoundPart) -> tuple[list[float], float]:
        """Gives the seconds of each call, and the share of a core that other processes took."""
        feeds = [feed_for(session.inputs, sample) for sample in task.timed_samples(part.shapes)]
        seconds, busy = session.time(feeds, part.regimen)
        # Real inputs differ in their work, so each must count equally, unless the count was set.
        surplus = len(seconds) % len(feeds) if part.regimen.seconds else 0
        return seconds[: len(seconds) - surplus] or seconds, busy
