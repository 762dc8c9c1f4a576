"""What embedders and rerankers share when they are graded on a search."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples, Grades, Scored, Task
from infersweep.tasks.data.collections import Collection, Judgements, is_collection, read_collection

DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)


class Layout(NamedTuple):
    queries: list[str]
    candidates: list[list[str]]
    """The ids of the documents that each query ranks. A single list serves them all."""


def top(scores: NDArray[Any]) -> NDArray[Any]:
    """The places of the highest scores along the last axis. NaN comes last."""
    return np.argsort(-scores, kind="stable")[..., :DEPTH]


class Ranking(Task):
    main_metric = "ndcg10"

    @abstractmethod
    def examples_of(self, found: Collection) -> tuple[list[Any], list[list[str]]]:
        """The model's inputs, and `Layout.candidates`."""

    @abstractmethod
    def rankings(self, answers: Iterator[Any], layout: Layout) -> list[list[str]]:
        """The ids of each query's best documents, from the model's answer for each input."""

    def read(self, dataset: Dataset) -> Examples:
        if not is_collection(dataset):  # calibration may be any table of texts
            return super().read(dataset)  # type: ignore[safe-super]
        self.require_pipeline()
        found = read_collection(dataset)
        if len(found.documents) < 2:
            raise InputError(
                f"{dataset.path} gives under two documents to rank. Raise dataset.limit."
            )
        if found.is_judged and not any(gain > 0 for own in found.listed for gain in own.values()):
            raise InputError(f"{dataset.path}: no document has a relevance above 0.")
        inputs, candidates = self.examples_of(found)
        texts = [tuple(map(_text, example)) for example in inputs]
        labels = found.listed if found.is_judged else None
        return Examples(inputs, labels, texts, found.notes, Layout(found.queries, candidates))

    def answers(self, predictions: Iterator[Prediction], examples: Examples) -> list[Prediction]:
        if not (layout := examples.layout):
            return list(predictions)
        rankings = self.rankings((prediction.answer for prediction in predictions), layout)
        sizes = [len(ids) for ids in layout.candidates] * len(rankings)
        pairs = zip(rankings, sizes, strict=False)
        return [Prediction(ids, {"candidates": size}) for ids, size in pairs]

    def questions(self, examples: Examples) -> Sequence[Any]:
        return [(query,) for query in examples.layout.queries]

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        ndcg, recall, chance = zip(*map(_graded, predictions, labels), strict=True)
        metrics = {"ndcg10": fmean(ndcg), "recall10": fmean(recall)}
        luck = fmean(chance)  # a random order seldom scores 0 or 1, so it varies less than a coin
        return Grades(metrics, {"ndcg10": list(ndcg)}, luck, luck * (1 - luck) / 2)

    def agreement(self, scored: Scored) -> Grades:
        return Grades.of(
            agreement=list(map(_overlap, scored.answers, scored.baseline, scored.details))
        )

    def input_text(self, example: Any) -> str:
        return " | ".join(map(_text, example))

    def answer_text(self, answer: Any, example: Any) -> str:
        """A ranking, or the relevant documents of a query's judgements."""
        return ", ".join(id_ for id_ in answer if isinstance(answer, list) or answer[id_] > 0)


def _text(part: str | tuple[str, str]) -> str:
    return part if isinstance(part, str) else part[1]


def _graded(prediction: Prediction, judgements: Judgements) -> tuple[float, float, float]:
    """nDCG and recall as trec_eval has them, and the nDCG that a random order would get."""
    if not (gains := sorted((gain for gain in judgements.values() if gain > 0), reverse=True)):
        return 0, 0, 0
    found = [max(0, judgements.get(id_, 0)) for id_ in prediction.answer]
    by_luck = [sum(gains) / prediction.details["candidates"]] * len(found)
    ideal, actual, lucky = (
        float(_DISCOUNTS[: len(g)] @ g[:DEPTH]) for g in (gains, found, by_luck)
    )
    return actual / ideal, sum(gain > 0 for gain in found) / len(gains), min(1, lucky / ideal)


def _overlap(ours: list[str], theirs: list[str], details: dict[str, Any]) -> float:
    """Of the top ten. Any order of few candidates has the same ten, so then of the top half."""
    depth = min(DEPTH, -(-details["candidates"] // 2))
    return float(len({*ours[:depth]} & {*theirs[:depth]}) / depth)
