"""Times the whole way from raw examples to answers: preprocessing, the model and decoding."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from infersweep.backend.targets import Metered
from infersweep.bench.scopes.model import RoundPart, Scope
from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.tensors import Shape, Shapes, feed_for
from infersweep.serving.timing import drive
from infersweep.tasks.base import Examples, Task

_LENGTHS = (16, 32, 48, 64, 128, 256, 512)
_MOST_EXAMPLES = 5000


@dataclass(frozen=True)
class PipelineScope(Scope):
    name: str = "pipeline"
    times_examples = True

    def task(self, source: Source, model: Model, dataset: Dataset) -> Task:
        task = super().task(source, model, dataset)
        task.require_pipeline()
        return task

    def contender_dims(self, task: Task, shapes: Shapes) -> tuple[Shape, ...] | None:
        """Shorter lengths spare a fixed artifact most of its padding. The last is the job's own."""
        spec = next(iter(task.inputs.values()))
        if not task.pads_rows or spec.fixed(1):
            return None
        batch, length = next(iter(shapes.values()))
        lengths = [*(size for size in _LENGTHS if size < length), length]
        return tuple((n,) if spec.fixed(0) else (batch, n) for n in lengths)

    def timed_shapes(self, shapes: Shapes, gears: Sequence[Shapes]) -> Sequence[Shapes]:
        """A pipeline picks the smallest gear that holds an example, so it uses them all."""
        return gears

    def timed_examples(self, task: Task, shapes: Shapes, examples: Examples | None) -> list[Any]:
        inputs = list(examples.inputs) if examples else [task.raw_sample(shapes)]
        return inputs[:: 1 + len(inputs) // _MOST_EXAMPLES]

    def time(self, session: Metered, task: Task, part: RoundPart) -> tuple[list[float], float]:
        for gear in part.gears:  # a runtime may compile each when it first meets it
            session.run(feed_for(session.inputs, task.timed_samples(gear)[0]))
        pipeline, examples = task.open(part.setup), list(part.examples)
        random.Random(part.number).shuffle(examples)  # a slow job sees few, so they must be typical
        endless, batch = cycle(examples), part.setup.shape[0]

        def call() -> object:
            return list(map(pipeline.present, pipeline.predict(session, islice(endless, batch))))

        return drive(call, part.regimen)
