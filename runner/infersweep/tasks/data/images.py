"""Reads images: a table of paths, or a folder, perhaps with a folder for each class."""

import hashlib
import os
import re
from collections.abc import Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.serving.images import eight_bit, open_image
from infersweep.tasks.data.tables import Columns, Table, TableRow, read_table, selected, text_of

_NAMES = ("image", "img", "image_path", "path", "file", "file_name", "filename")
_COLUMNS = Columns([[name] for name in _NAMES])
_SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|p[pg]m|avif)", re.IGNORECASE)


class Picture(NamedTuple):
    source: Path | bytes
    content: str
    """Its hash."""
    size: tuple[int, int]
    """Its width and height, once it is upright."""


def image_table(dataset: Dataset) -> Table:
    if not (path := Path(dataset.path or "")).is_dir():
        return read_table(dataset, _COLUMNS)
    files = _visible_files(path)
    found = [file for file in files if _SUFFIXES.fullmatch(file.suffix)]
    rows = selected(_by_class(path, found, dataset.label_column != "none"), dataset)
    others = listing((file.name for file in sorted({*files} - {*found})), 3)
    return Table(rows, (f"Skipped non-image files: {others}.",) * bool(others))


def images_in(folder: Path) -> list[Path]:
    return [file for file in _visible_files(folder) if _SUFFIXES.fullmatch(file.suffix)]


def _visible_files(root: Path) -> list[Path]:
    files = []
    for folder, inner, names in os.walk(root, followlinks=True):
        inner[:] = (name for name in inner if not name.startswith("."))
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(files)


def _by_class(root: Path, files: Sequence[Path], with_labels: bool) -> list[TableRow]:
    """Interleaves the classes, so that dataset.limit keeps some images of each."""
    by_class: dict[str | None, list[TableRow]] = {}
    for path in files:
        label = None if path.parent == root else path.relative_to(root).parts[0]
        row = TableRow(str(path), (str(path),), label if with_labels else None)
        by_class.setdefault(label, []).append(row)
    if with_labels and None in by_class and len(by_class) > 1:
        stray = by_class[None][0].place
        raise InputError(f"{stray} is outside the class folders. Move it into one, or remove it.")
    return [row for row in chain(*zip_longest(*by_class.values())) if row]


def picture(folder: Path, cell: Any, place: str) -> Picture:
    """Checks that the image decodes. A relative path starts from `folder`."""
    if isinstance(cell, dict):  # as the Hub stores images
        cell = cell.get("bytes") or cell.get("path")
    if not isinstance(cell, bytes):
        cell = folder / text_of(cell, place).strip().replace("\\", "/")
    try:
        content = cell if isinstance(cell, bytes) else cell.read_bytes()
        with open_image(content) as image:
            width, height = image.size
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            image.draft(None, (1, 1))  # decodes faster, and still detects a truncated file
            image.load()
            eight_bit(image)
    except (OSError, ValueError) as error:
        raise InputError(f"{place}: cannot read the image: {error}") from None
    size = (height, width) if is_turned else (width, height)
    return Picture(cell, hashlib.sha256(content).hexdigest(), size)
