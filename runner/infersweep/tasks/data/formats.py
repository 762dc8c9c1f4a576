"""Reads records from CSV, TSV, JSON, JSON Lines, Parquet and the Hub, as a stream."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TextIO

from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.model import hub

RawRows = Iterator[tuple[str, dict[str, Any]]]
"""Records, each with its location in the file for error messages."""
HeaderFit = Callable[[Sequence[str]], int]
"""Scores how much a line's cells look like the header."""
_NumberedCells = Iterator[tuple[int, list[str]]]

STRUCTURED = (".json", ".jsonl", ".ndjson", ".parquet")
_HEADER_SEARCH_LINES = 20
_CHUNK, _BATCH = 2**20, 256
_ENDS_IN_NUMBER = re.compile(r'([\t,;|]) *"?-?\d+([.,]\d+)?([eE][-+]?\d+)?"?\1*\s*$')
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum)\b\W*", re.IGNORECASE)


@dataclass(frozen=True)
class NamedNumber:
    """A label from a data set that stores class numbers and lists their names separately."""

    number: int
    name: str


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_lines(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        yield from file


def read_json(path: Path) -> Any:
    with _opened(path) as file:
        try:
            return json.load(file)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from None


def json_form(path: Path) -> Literal["list", "lines", "object"]:
    """Detects a .json file's layout: the Hub's tools write JSON Lines under that suffix."""
    with _opened(path) as file:
        if file.read(_CHUNK).lstrip().startswith("["):
            return "list"
    first, second, *_ = *islice(filter(str.strip, read_lines(path)), 2), "", ""
    return "lines" if first.rstrip().endswith("}") and second.lstrip()[:1] == "{" else "object"


@lru_cache(1024)  # so that records share their keys
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def read_records(dataset: Dataset, fit: HeaderFit, without_header: Sequence[str]) -> RawRows:
    path = Path(dataset.path or "")
    if not path.is_absolute():
        table = hub.data_set(str(path), dataset.subset, dataset.split or "train")
        return _arrow(str(path), table.schema, table.to_batches(_BATCH))
    match path.suffix.lower():
        case ".csv" | ".tsv" | ".txt":
            return _delimited(path, fit, without_header)
        case ".json" if (form := json_form(path)) != "lines":
            values = _json_list(path) if form == "list" else _json_object(path)
            return (_record(f"{path}, example {n}", value) for n, value in enumerate(values, 1))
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


def _json_lines(path: Path) -> RawRows:
    for number, line in enumerate(read_lines(path), 1):
        if line.strip():
            try:
                yield _record(f"{path}, line {number}", json.loads(line))
            except ValueError:
                raise InputError(f"{path}, line {number}: not one JSON object a line.") from None


def _json_list(path: Path) -> Iterator[Any]:
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"\s*\[\s*")
    later_gap, text, done = re.compile(r"\s*,\s*"), "", 0
    with _opened(path) as file:
        while more := file.read(max(_CHUNK, len(text) - done)):
            text, done = text[done:] + more, 0
            with suppress(json.JSONDecodeError):  # the rest of this item is not read yet
                while before := gap.match(text, done):
                    (value, done), gap = decode(text, before.end()), later_gap
                    yield value
    if text[done:].strip() != "]":
        read_json(path)  # raises the syntax error, with its line number


def _json_object(path: Path) -> list[Any]:
    """The records in a JSON object that holds either a list of records or a list per column."""
    if not isinstance(content := read_json(path), dict):
        return [content]
    columns = [list(c.values()) if isinstance(c, dict) else c for c in content.values()]
    lists = [column for column in columns if isinstance(column, list)]
    tables = [one for one in lists if one and isinstance(one[0], dict)]
    if len(tables) > 1:
        raise InputError(f"{path} holds several lists of examples. Save one of them alone.")
    if tables:
        return tables[0]
    if len(lists) == len(columns) and len(set(map(len, lists))) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*lists, strict=True)]
    return [content]


def _parquet(path: Path) -> RawRows:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=_CHUNK, pre_buffer=False) as file:
            yield from _arrow(str(path), file.schema_arrow, file.iter_batches(_BATCH))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _arrow(name: str, schema: Any, batches: Iterable[Any]) -> RawRows:
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {
        column: names
        for column, feature in about.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and (names := feature.get("feature", feature).get("names"))
    }

    def named(value: Any, names: Sequence[str]) -> Any:
        if isinstance(value, list):
            return [named(part, names) for part in value]
        return NamedNumber(value, names[value]) if value in range(len(names)) else value

    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        row |= {column: named(row[column], classes[column]) for column in classes.keys() & row}
        yield _record(f"{name}, row {number}", row)


def _delimited(path: Path, fit: HeaderFit, without_header: Sequence[str]) -> RawRows:
    rest = read_lines(path)
    lines = list(islice(rest, _HEADER_SEARCH_LINES))
    delimiters = ",;\t|" if path.suffix.lower() == ".csv" else "\t,;|"
    # The header is the early line, and the delimiter, that give the most known column names.
    fits = {
        (start, mark): fit([plain_name(cell.strip().strip('"')) for cell in line.split(mark)])
        for start, line in enumerate(lines)
        for mark in delimiters
    }
    start, delimiter = max(fits, key=fits.__getitem__, default=(0, ","))
    header: Sequence[str] = []
    if lines and not any(fits.values()):
        start = next((index for index, line in enumerate(lines) if line.strip()), 0)
        if ends_in_number := _ENDS_IN_NUMBER.search(lines[start]):
            header, delimiter = without_header, ends_in_number[1]
        if not header:
            names = re.split(f"[{delimiters}]", lines[start].strip())
            yield str(path), dict.fromkeys(names)  # read_table lists these names in its error
            return
    total = None
    for number, cells in _split(path, chain(lines[start:], rest), start, delimiter):
        if not header:
            header = [plain_name(cell) for cell in cells]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{path} has two columns named {twice[0]}. Rename one.")
        elif filled := [cell.strip() for cell in cells if cell.strip()]:
            # "Total" may be a real text, so it is refused only in a last or incomplete row.
            total = _totals_row_error(path, number, filled[0])
            if total and len(filled) < len(list(filter(None, header))):
                raise total
            if "".join(cells[len(header) :]).strip() or any(header[len(cells) :]):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} fields, but the header has "
                    f"{len(header)}. Fields are separated by {delimiter!r}; check that line."
                )
            yield f"{path}, line {number}", dict(zip(header, cells, strict=False))
    if total:
        raise total


def _totals_row_error(path: Path, number: int, cell: str) -> InputError | None:
    if not _TOTAL.fullmatch(cell):
        return None
    return InputError(
        f"{path}, line {number}: the row {cell!r} looks like a sum of the others. Delete it. If it "
        "is an example, fill its cells and move it up."
    )


def _split(path: Path, lines: Iterable[str], start: int, delimiter: str) -> _NumberedCells:
    if delimiter == "\t":  # a stray quote is common in a TSV, and must not swallow the next rows
        for number, line in enumerate(lines, start + 1):
            yield number, [_unquoted(cell) for cell in line.rstrip("\n").split("\t")]
        return
    csv.field_size_limit(2**30)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = start + 1
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: check the quotes ({error}).") from None


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*+"', cell) else cell
