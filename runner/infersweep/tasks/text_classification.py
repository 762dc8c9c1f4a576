"""Classifies single texts or pairs, or gives each a score."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples, Grades, Task
from infersweep.tasks.classification import Classification
from infersweep.tasks.correlation import SCORED_COLUMNS, scored_examples, spearman_grades
from infersweep.tasks.data.collections import Collection, is_collection
from infersweep.tasks.data.tables import TEXT_COLUMNS, read_table
from infersweep.tasks.ranking import Layout, Ranking, top
from infersweep.tasks.text import TextTask

_ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Tanh": "tanh"}


class TextClassification(Classification, TextTask):
    pipeline = "text:TextClassifier"
    main_metric = "accuracy"

    @classmethod
    def create(cls, source: Source, model: Model, dataset: Dataset | None) -> Task:
        task = cls(source, model)
        if task.declared_class_count() != 1:
            return task
        return (Reranking if is_collection(dataset) else TextScoring)(source, model)

    @property
    def _activation(self) -> str:
        """A CrossEncoder's saved activation. Empty if the scores are probabilities anyway."""
        return "" if self.chooses_one or self.gives_probabilities else self.sentence.activation

    def options(self) -> dict[str, Any]:
        saved = {"activation": _ACTIVATIONS.get(self._activation, "none")}
        given = self.model.prompts
        prompts = {"prompt": given.query, "document_prompt": given.document}
        prompts = {key: text for key, text in prompts.items() if text is not None}
        return super().options() | (saved if self._activation else {}) | prompts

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


class Reranking(Ranking, TextScoring):
    """Orders each query's candidates by their scores."""

    def examples_of(self, found: Collection) -> tuple[list[Any], list[list[str]]]:
        candidates = found.candidates()
        pairs = zip(found.queries, candidates, strict=True)
        return [(query, found.documents[id_]) for query, ids in pairs for id_ in ids], candidates

    def rankings(self, answers: Iterator[Any], layout: Layout) -> list[list[str]]:
        return [
            [ids[number] for number in top(np.ravel(list(islice(answers, len(ids)))))]
            for ids in layout.candidates
        ]
