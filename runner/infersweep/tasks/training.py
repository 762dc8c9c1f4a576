"""Fine-tunes a text classifier on one batch, over and over, so that its loss must fall."""

from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np

from infersweep.base.digests import digest
from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.model.task_kinds import inferred_task
from infersweep.serving.tensors import Arrays, Shapes
from infersweep.tasks.text_classification import TextClassification

CHECKED_STEPS = 20
_LARGEST_BATCH = 1024


class TextTraining(TextClassification):
    tolerance = 0.01  # rounding adds up from step to step

    def __init__(self, source: Source, model: Model, dataset: Dataset) -> None:
        if source.header or source.task != "text-classification":
            raise InputError(
                "measure.scope=training_step trains a text classifier's checkpoint. To give an "
                "encoder a new head, add model.task=text-classification."
            )
        super().__init__(source, model)
        self.has_head = inferred_task(source.config) == "text-classification"
        if not self.chooses_one:
            raise InputError("measure.scope=training_step needs a model that chooses one class.")
        self.new_head_classes = 0 if self.has_head else len(self.class_names)
        self.rows: list[tuple[Any, int]] = []
        if dataset.path:
            examples = self.read(dataset)
            if not examples.labels:
                raise InputError(
                    "Training needs labels, and the data has none. Name their column with "
                    "dataset.label_column, or leave out dataset.path for a generated batch."
                )
            self.rows = list(zip(examples.inputs, examples.labels, strict=True))[:_LARGEST_BATCH]

    def declared_class_count(self) -> int | None:
        return super().declared_class_count() if self.has_head or not self.model.labels else None

    @cached_property
    def digest(self) -> str:
        return digest([super().digest, self.rows])

    def samples(self, shapes: Shapes) -> list[Arrays]:
        return [self._real(shapes) if self.rows else self._generated(shapes)] * CHECKED_STEPS

    def served_shapes(self, shapes: Shapes) -> Shapes:
        return shapes

    @property
    def required_outputs(self) -> list[str]:
        return ["loss"]

    def _real(self, shapes: Shapes) -> Arrays:
        texts, labels = zip(*islice(cycle(self.rows), shapes["input_ids"][0]), strict=True)
        ((_, arrays),) = self.open(self.setup(shapes, [shapes])).batches(texts)
        return arrays | {"labels": np.array(labels)}

    def _generated(self, shapes: Shapes) -> Arrays:
        """Every other row is padded, so that a build that ignores the mask cannot pass."""
        (full, padded), rows = super().samples(shapes), np.arange(shapes["input_ids"][0])
        batch = {name: np.where(rows[:, None] % 2, full[name], padded[name]) for name in full}
        return batch | {"labels": rows % len(self.class_names)}
