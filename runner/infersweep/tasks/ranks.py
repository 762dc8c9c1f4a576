"""Grades models that output a score by their Spearman correlation with the labels."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.data.tables import TEXT_COLUMNS, Columns, Table, TableRow, text_of

SCORED_COLUMNS = Columns(
    TEXT_COLUMNS.inputs,
    labels=("score", "similarity", "similarity_score", "label", "relatedness_score", "relevance"),
    without_header=("sentence1", "sentence2", "score"),  # as the STS benchmark is published
)


def scored_examples(table: Table, dataset: Dataset) -> Examples:
    texts = [row.texts for row in table.rows]
    if table.rows[0].label is None:
        return Examples(texts, notes=table.notes)
    scores = [_score(row) for row in table.rows]
    _refuse_unclear_commas(table.rows)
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


def _refuse_unclear_commas(rows: Sequence[TableRow]) -> None:
    """Among scores without a comma, 1,250 could mean either 1250 or 1.25."""
    commas = [row for row in rows if "," in str(row.label)]
    thousands = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")
    if 0 < len(commas) < len(rows) and all(thousands.fullmatch(row.label) for row in commas):
        raise InputError(
            f"{commas[0].place}: the comma in the score {commas[0].label!r} may mark decimals or "
            "thousands. Write scores with a decimal point, and no separator for thousands."
        )


def _score(row: TableRow) -> float:
    text = text_of(row.label, row.place)
    digits = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    try:
        if np.isfinite(score := float(digits.replace(",", "."))):
            return score
    except ValueError:
        pass
    raise InputError(f"{row.place}: the score {text!r} is not a number.")
