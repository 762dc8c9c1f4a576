"""Classifies single texts or pairs, or gives each a score."""

from collections.abc import Iterator, Sequence
from typing import Any

from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples, Grades, Task
from infersweep.tasks.classification import Classification
from infersweep.tasks.data.tables import TEXT_COLUMNS, read_table
from infersweep.tasks.ranks import SCORED_COLUMNS, scored_examples, spearman_grades
from infersweep.tasks.text import TextTask

_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}


class TextClassification(Classification, TextTask):
    pipeline = "text:TextClassifier"
    main_metric = "accuracy"

    @classmethod
    def create(cls, source: Source, model: Model, dataset: Dataset | None) -> Task:
        task = cls(source, model)
        return TextScoring(source, model) if task.declared_class_count() == 1 else task

    @property
    def _activation(self) -> str:
        """A CrossEncoder's saved activation. Empty if the scores are probabilities anyway."""
        return "" if self.chooses_one or self.gives_probabilities else self.sentence.activation

    def options(self) -> dict[str, Any]:
        saved = {"activation": _ACTIVATIONS.get(self._activation, "none")}
        return super().options() | (saved if self._activation else {})

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if self._activation not in ("", *_ACTIVATIONS):
            yield f"Scores are the raw outputs: the model's {self._activation} is not applied."

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        table = read_table(dataset, TEXT_COLUMNS)
        examples = Examples([row.texts for row in table.rows], notes=table.notes)
        return self.labelled(examples, table.rows, dataset)


class TextScoring(TextClassification):
    """A model with one output, such as a reranker."""

    main_metric = "spearman"

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        return scored_examples(read_table(dataset, SCORED_COLUMNS), dataset)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[float]) -> Grades:
        return spearman_grades(predictions, labels)
