"""Times one step of fine-tuning. Its sessions take a labelled batch, learn, and give a `loss`."""

import math
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from infersweep.base.stats import Rounds
from infersweep.bench.scopes.model import Run, Scope
from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.tensors import Arrays, Shapes
from infersweep.steps import Curves
from infersweep.tasks.base import Task
from infersweep.tasks.training import TextTraining

_MOST_PLOTTED = 500


@dataclass(frozen=True)
class TrainingScope(Scope):
    name: str = "training_step"
    serves = False

    def task(self, source: Source, model: Model, dataset: Dataset) -> Task:
        return TextTraining(source, model, dataset)

    def check(
        self, out: Path, run: Run, task: Task, shapes: Shapes, outputs: list[Arrays], fixed: bool
    ) -> Curves:
        """Each call changes the weights, so only the sequence of losses can be checked."""
        steps = enumerate(float(own["loss"]) for own in outputs)
        finite = [(step, loss) for step, loss in steps if math.isfinite(loss)]
        return {"loss": finite} if finite else {}

    def timed_curves(self, rounds: Rounds) -> Curves:
        steps = islice(chain(*rounds), _MOST_PLOTTED)
        return {"step_ms": [(step, seconds * 1e3) for step, seconds in enumerate(steps)]}
