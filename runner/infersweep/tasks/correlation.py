"""Grades models that output a score by their Spearman correlation with the labels."""

from collections.abc import Sequence

import numpy as np

from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.data.tables import TEXT_COLUMNS, Columns, Table, scores_of

SCORED_COLUMNS = Columns(
    TEXT_COLUMNS.inputs,
    labels=("score", "similarity", "similarity_score", "label", "relatedness_score", "relevance"),
    without_header=("sentence1", "sentence2", "score"),  # as the STS benchmark is published
)


def scored_examples(table: Table, dataset: Dataset) -> Examples:
    texts = [row.texts for row in table.rows]
    if table.rows[0].label is None:
        return Examples(texts, notes=table.notes)
    scores = scores_of(table.rows)
    if len(set(scores)) < 2:
        raise InputError(f"{dataset.path}: every row has the same score, so none can be ranked.")
    return Examples(texts, scores, notes=table.notes)


def spearman_grades(predictions: Sequence[Prediction], labels: Sequence[float]) -> Grades:
    from scipy.stats import rankdata, zscore

    x, y = (np.nan_to_num(zscore(rankdata(v))) for v in ([p.answer for p in predictions], labels))
    spearman = float(np.mean(x * y))
    # Linearising the correlation gives a mean over examples, as a paired interval needs.
    scores = (x * y + spearman * (1 - (x * x + y * y) / 2)).tolist()
    return Grades({"spearman": spearman}, {"spearman": scores}, variance=1)
