"""Writes tables that are safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from infersweep.base.files import write_whole


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerows(rows[:1])
    writer.writerows(map(_inert, row.values()) for row in rows)
    write_whole(path, text.getvalue())


def _inert(cell: object) -> object:
    """A spreadsheet would run such a text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
