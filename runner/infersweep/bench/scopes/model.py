"""The default scope, which times one call of the model. The other scopes override its methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from infersweep.backend.targets import Metered
from infersweep.base.stats import Rounds
from infersweep.bench.recordings import VARIES, record
from infersweep.manifest import DEFAULT_SCOPE, Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.pipeline import Setup
from infersweep.serving.tensors import Arrays, Shape, Shapes, feed_for
from infersweep.serving.timing import Regimen
from infersweep.steps import Curves
from infersweep.tasks import task_for
from infersweep.tasks.base import Examples, Task
from infersweep.tasks.comparator import mismatch

Run = Callable[[Arrays], Arrays]


class RoundPart(NamedTuple):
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

    def check(
        self, out: Path, run: Run, task: Task, shapes: Shapes, outputs: list[Arrays], fixed: bool
    ) -> Curves:
        """Runs more checks after the samples. `fixed` says that the artifact takes only `shapes`.

        It records what padding does to the outputs, and whether they vary from call to call.
        """
        if unpadded := task.unpadded_sample(shapes):
            record(out, outputs[-1] if fixed else run(unpadded), padded=fixed)
        if mismatch([(run(task.samples(shapes)[0]), outputs[0])], task.tolerance):
            (out / VARIES).touch()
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
