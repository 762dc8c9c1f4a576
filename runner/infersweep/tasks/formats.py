"""Reads records from CSV, TSV, JSON, JSON Lines, Parquet and the Hub."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersweep import hub
from infersweep.errors import InputError
from infersweep.manifest import Dataset

Records = Iterator[tuple[str, dict[str, Any]]]
"""Each with its place in the file, for messages."""
HeaderFit = Callable[[Sequence[str]], int]

STRUCTURED = (".json", ".jsonl", ".ndjson", ".parquet")
_HEADER_SEARCH_LINES = 20


@dataclass(frozen=True)
class NamedNumber:
    """A class of a data set that stores numbers and lists their names."""

    number: int
    name: str


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path) -> Any:
    """None if the file holds JSON Lines, as the Hub's tools write under this suffix."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_records(dataset: Dataset, fit: HeaderFit, without_header: Sequence[str]) -> Records:
    path = Path(dataset.path or "")
    if not path.is_absolute():
        return _arrow(str(path), hub.data_set(str(path), dataset.subset, dataset.split))
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return _delimited(path, fit, without_header)
        case ".json" if (content := read_json(path)) is not None:
            return _json(path, content)
        case ".json" | ".jsonl" | ".ndjson":
            return _json_lines(path)
        case ".parquet":
            return _parquet(path)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}.")
    raise InputError(f"{path} is not a .csv, .tsv, .json, .jsonl or .parquet file. Save it as one.")


def _record(place: str, value: object) -> tuple[str, dict[str, Any]]:
    if not isinstance(value, dict):
        raise InputError(f"{place}: each example must be one JSON object.")
    return place, {plain_name(key): cell for key, cell in value.items()}


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                yield _record(f"{path}, line {number}", json.loads(line))
            except ValueError:
                raise InputError(f"{path}, line {number}: not one JSON object a line.") from None


def _json(path: Path, content: Any) -> Records:
    """A list of objects, perhaps under a key, or an object of columns."""
    if isinstance(content, dict):
        columns = [list(c.values()) if isinstance(c, dict) else c for c in content.values()]
        lists = [column for column in columns if isinstance(column, list)]
        tables = [one for one in lists if one and isinstance(one[0], dict)]
        if len(tables) > 1:
            raise InputError(f"{path} holds several lists of examples. Save one of them alone.")
        if tables:
            content = tables[0]
        elif len(lists) == len(columns) and len(set(map(len, lists))) == 1:
            content = [dict(zip(content, row, strict=True)) for row in zip(*lists, strict=True)]
    for number, value in enumerate(content if isinstance(content, list) else [content], 1):
        yield _record(f"{path}, example {number}", value)


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        return _arrow(str(path), pyarrow.parquet.read_table(path, memory_map=True))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _arrow(name: str, table: Any) -> Records:
    about = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {
        column: names
        for column, feature in about.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and (names := feature.get("feature", feature).get("names"))
    }

    def named(value: Any, names: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [named(part, names) for part in value]
        return NamedNumber(value, names[value]) if value in range(len(names)) else value

    rows = (row for batch in table.to_batches(256) for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        row |= {column: named(row[column], classes[column]) for column in classes.keys() & row}
        yield _record(f"{name}, row {number}", row)


def _delimited(path: Path, fit: HeaderFit, without_header: Sequence[str]) -> Records:
    lines = io.StringIO(read_text(path)).readlines()
    delimiters = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    # Of the first lines, and each way to split them, the one that names the most known columns.
    fits = {
        (start, mark): fit([plain_name(cell.strip().strip('"')) for cell in line.split(mark)])
        for start, line in enumerate(lines[:_HEADER_SEARCH_LINES])
        for mark in delimiters
    }
    start, delimiter = max(fits, key=fits.__getitem__, default=(0, ","))
    header: Sequence[str] = []
    if lines and not any(fits.values()):
        start = next((index for index, line in enumerate(lines) if line.strip()), 0)
        if ends_in_number := re.search(r'([\t,;|]) *"?-?\d+([.,]\d+)?"?\s*$', lines[start]):
            header, delimiter = without_header, ends_in_number[1]
        if not header:
            names = re.split(f"[{delimiters}]", lines[start].strip())
            yield str(path), dict.fromkeys(names)  # for the message that lists them
            return
    for number, cells in _split(path, lines, start, delimiter):
        if not header:
            header = [plain_name(cell) for cell in cells]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
        elif "".join(cells).strip():
            if "".join(cells[len(header) :]).strip() or any(header[len(cells) :]):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} fields, but the header has "
                    f"{len(header)}. Fields are separated by {delimiter!r}; check that line."
                )
            yield f"{path}, line {number}", dict(zip(header, cells, strict=False))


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
