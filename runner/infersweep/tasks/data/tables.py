"""Finds the input and label columns of a table, and picks its rows."""

import heapq
import math
import random
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.model import hub
from infersweep.serving.unicode import unreadable
from infersweep.tasks.data.formats import RawRows, plain_name, read_records

T = TypeVar("T")
LONGEST_TEXT = 1_000_000
_LABEL_COLUMNS = ("label", "labels", "gold_label", "target", "class", "category", "sentiment")
_ID_COLUMNS = ("", "id", "idx", "index", "unnamed:_0", "__index_level_0__")


@dataclass(frozen=True)
class Columns:
    """The usual names of a task's columns, the best first."""

    inputs: Sequence[Sequence[str]]
    """Alternative groups of input columns. A group has two names for a pair of texts."""
    labels: Sequence[str] = _LABEL_COLUMNS
    without_header: Sequence[str] = ()
    """The column names to assume when the first line ends in a number, and so is no header."""

    def inputs_among(self, names: Iterable[str]) -> Sequence[str] | None:
        return next((group for group in self.inputs if set(group) <= set(names)), None)

    def fit(self, names: Sequence[str]) -> int:
        """How much these cells look like the header."""
        known = {*self.labels, *(name for group in self.inputs for name in group)}
        return len(known & set(names)) if self.inputs_among(names) else 0


_TEXT_NAMES = ("text", "sentence", "review", "content", "comment", "tweet")
_PAIR_NAMES = [
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("query", "passage"),
    ("query", "document"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
]
TEXT_COLUMNS = Columns([*_PAIR_NAMES, *((name,) for name in _TEXT_NAMES)])


@dataclass(frozen=True, slots=True)
class TableRow:
    place: str
    inputs: tuple[Any, ...]
    label: Any
    """None if the data has no labels."""

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(text_of(value, self.place) for value in self.inputs)


@dataclass(frozen=True)
class Table:
    rows: list[TableRow]
    notes: tuple[str, ...] = ()
    all_labels: Callable[[], Iterable[tuple[str, Any]]] = tuple
    """Rereads the location and label of every row, including those that dataset.limit left out."""


def text_of(value: object, place: str) -> str:
    if not isinstance(value, str | int | float):
        raise InputError(f"{place}: expected a text or a number, and found {value!r:.40}.")
    if len(text := str(value)) > LONGEST_TEXT:
        raise InputError(f"{place}: a text has over {LONGEST_TEXT:,} characters, the limit.")
    if reason := unreadable(text):
        raise InputError(f"{place}: {reason}")
    return text


def selected(rows: Iterable[T], dataset: Dataset, may_be_empty: bool = False) -> list[T]:
    """The first dataset.limit rows, or a random sample if there is a seed, in the file's order."""
    if dataset.seed is None or not dataset.limit:
        chosen = list(islice(rows, dataset.limit))
    else:
        chance = random.Random(dataset.seed)
        sample = heapq.nsmallest(dataset.limit, enumerate(rows), lambda _: chance.random())
        chosen = [row for _, row in sorted(sample, key=lambda numbered: numbered[0])]
    if not (chosen or may_be_empty):
        raise InputError(f"{dataset.path} holds no examples.")
    return chosen


def read_table(dataset: Dataset, columns: Columns) -> Table:
    notes = []
    if not (Path(name := dataset.path or "").is_absolute() or dataset.split):
        dataset = dataset.replace(split=hub.held_out_split(name, dataset.subset))
        if dataset.split not in ("validation", "test"):
            notes.append(
                f"{name} has no validation or test split, so {dataset.split} is scored. If the "
                "model was trained on it, its scores are too high. Choose with dataset.split=NAME."
            )
    if dataset.input_columns:
        if len(dataset.input_columns) not in {len(group) for group in columns.inputs}:
            raise InputError("dataset.input_columns has the wrong number of columns for this task.")
        named = [plain_name(name) for name in dataset.input_columns]
        columns = Columns([named], columns.labels)

    def stream() -> RawRows:
        return read_records(dataset, columns.fit, columns.without_header)

    records = selected(stream(), dataset)
    names = list(dict.fromkeys(name for _, record in records for name in record))
    if not (inputs := columns.inputs_among(names)):
        expected = listing((" with ".join(group) for group in reversed(columns.inputs)), 7)
        raise InputError(
            f"{dataset.path} has no input column. Its header has {listing(n[:30] for n in names)}; "
            f"expected one of: {expected}. Name yours with dataset.input_columns=NAME"
            + (", or for a pair 'dataset.input_columns=[A,B]'." if columns.inputs[0][1:] else ".")
        )
    label = _label_column(dataset, [name for name in names if name not in inputs], columns)
    for name in inputs:
        if all(record.get(name) == "" for _, record in records):
            raise InputError(f"{dataset.path}: the column {name} is empty in every row.")
    rows = []
    records.reverse()
    while records:  # each is freed once its row is made
        place, record = records.pop()
        for name in (*inputs, *([label] if label else [])):
            if record.get(name) is None:
                raise InputError(f"{place}: {name} is missing.")
        cells = tuple(record[name] for name in inputs)
        rows.append(TableRow(place, cells, label and record[label]))

    def all_labels() -> Iterable[tuple[str, Any]]:
        return ((place, record[label]) for place, record in stream() if label in record)

    return Table(rows, tuple(notes), all_labels)


def _label_column(dataset: Dataset, others: Sequence[str], columns: Columns) -> str | None:
    given = dataset.label_column and plain_name(dataset.label_column)
    for name in [given] if given else columns.labels:
        if name in others:
            return name
    if given == "none" or (not given and set(others) <= set(_ID_COLUMNS)):
        return None
    raise InputError(
        f"{dataset.path} has no column named {given or columns.labels[0]}; besides the input it "
        f"has {listing(others) or 'none'}. Name it with dataset.label_column=NAME, or score by "
        "agreement with the baseline: dataset.label_column=none."
    )


def scores_of(rows: Sequence[TableRow]) -> list[float]:
    """The rows' labels as numbers."""
    scores = [_score(row) for row in rows]
    _refuse_unclear_commas(rows)
    return scores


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
        if math.isfinite(score := float(digits.replace(",", "."))):
            return score
    except ValueError:
        pass
    raise InputError(f"{row.place}: the score {text!r} is not a number.")
