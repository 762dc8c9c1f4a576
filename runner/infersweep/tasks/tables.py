"""Reads the input and label columns of a CSV, TSV or JSON Lines file."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset

Columns = Sequence[Sequence[str]]
"""The usual names of a task's input columns, each choice a group, the best first."""
Records = Iterator[tuple[int, dict[str, Any]]]

_LABEL_COLUMNS = ("label", "labels", "gold_label", "target", "class", "category", "sentiment")
_ID_COLUMNS = ("", "id", "idx", "index")
_HEADER_SEARCH_LINES = 20


@dataclass(frozen=True)
class Row:
    place: str
    inputs: tuple[str, ...]
    label: str | None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"dataset.path: cannot read {path}: {error.strerror}.") from None


def read_table(dataset: Dataset, usual: Columns) -> list[Row]:
    path = dataset.path
    assert path is not None
    if dataset.input_columns:
        if len(dataset.input_columns) > max(map(len, usual)):
            raise InputError("dataset.input_columns names more columns than this task reads.")
        usual = [[_plain(name) for name in dataset.input_columns]]
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        records = _json_lines(path)
    elif path.suffix.lower() in (".csv", ".tsv", ".txt"):
        records = _delimited(path, usual)
    else:
        raise InputError(f"dataset.path: {path} is not a .csv, .tsv or .jsonl file.")
    wanted = list(islice(records, dataset.limit))
    if not wanted:
        raise InputError(f"{path} holds no examples.")
    names = list(dict.fromkeys(name for _, record in wanted for name in record))
    inputs = _input_columns(names, usual) or _no_inputs(path, names, usual)
    label = _label_column(path, [name for name in names if name not in inputs], dataset)
    rows = []
    for line, record in wanted:
        place = f"{path}, line {line}"
        texts = tuple(_cell(record, name, place) for name in inputs)
        rows.append(Row(place, texts, _cell(record, label, place) if label else None))
    return rows


def _cell(record: dict[str, Any], name: str, place: str) -> str:
    if not isinstance(value := record.get(name), str | int | float):
        raise InputError(f"{place}: {name} is missing, or is no text or number.")
    return str(value)


def _input_columns(names: Sequence[str], usual: Columns) -> Sequence[str] | None:
    return next((group for group in usual if set(group) <= set(names)), None)


def _no_inputs(path: Path, names: Sequence[str], usual: Columns) -> Sequence[str]:
    expected = listing((" with ".join(group) for group in reversed(usual)), 7)
    raise InputError(
        f"{path} has no input column. Its header has {listing(name[:30] for name in names)}; "
        f"expected one of: {expected}. Name yours with dataset.input_columns=NAME."
    )


def _label_column(path: Path, others: Sequence[str], dataset: Dataset) -> str | None:
    given = dataset.label_column and _plain(dataset.label_column)
    for name in [given] if given else _LABEL_COLUMNS:
        if name in others:
            return name
    if given == "none" or (not given and set(others) <= set(_ID_COLUMNS)):
        return None
    raise InputError(
        f"{path} has no column named {given or 'label'}; besides the input it has "
        f"{listing(others) or 'none'}. Name it with dataset.label_column=NAME, or score by "
        "agreement with the baseline: dataset.label_column=none."
    )


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                record = {_plain(key): value for key, value in json.loads(line).items()}
            except (ValueError, AttributeError):
                raise InputError(f"{path}, line {number}: not one JSON object a line.") from None
            yield number, record


def _delimited(path: Path, usual: Columns) -> Records:
    lines = io.StringIO(read_text(path)).readlines()
    start, delimiter = _find_header(path, lines, usual)
    header: list[str] = []
    for number, cells in _split(path, lines, start, delimiter):
        if not header:
            header = [_plain(cell) for cell in cells]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
        elif "".join(cells).strip():
            if "".join(cells[len(header) :]).strip() or any(header[len(cells) :]):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} fields, but the header has "
                    f"{len(header)}. Fields are separated by {delimiter!r}; check that line."
                )
            yield number, dict(zip(header, cells, strict=False))


def _find_header(path: Path, lines: Sequence[str], usual: Columns) -> tuple[int, str]:
    """Of the first lines that name the input columns, the one that names the most columns."""
    delimiters = "\t,;|" if path.suffix.lower() != ".csv" else ",;\t|"
    known = {*_LABEL_COLUMNS, *(name for group in usual for name in group)}
    best, found = 0, None
    for index, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in delimiters:
            names = [_plain(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if _input_columns(names, usual) and len(known & set(names)) > best:
                best, found = len(known & set(names)), (index, delimiter)
    if not found and lines:
        _no_inputs(path, re.split(f"[{delimiters}]", lines[0].strip()), usual)
    return found or (0, ",")


def _split(
    path: Path, lines: Sequence[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    if delimiter == "\t":  # a stray quote is common in a TSV, and must not swallow the next rows
        for number, line in enumerate(lines[start:], start + 1):
            yield number, [_unquoted(cell) for cell in line.rstrip("\n").split("\t")]
        return
    csv.field_size_limit(2**30)
    reader = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: check the quotes ({error}).") from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())
