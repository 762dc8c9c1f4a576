"""Classifies images: a table of paths, or a folder for each class."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.images import eight_bit, open_image
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.classification import Classification
from infersweep.tasks.data.tables import Columns, TableRow, read_table, selected, text_of

_NAMES = ("image", "img", "image_path", "path", "file", "file_name", "filename")
_COLUMNS = Columns([[name] for name in _NAMES])
_SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|p[pg]m|avif)", re.IGNORECASE)
_NO_PROCESSOR = (
    "has no image processor. Describe its preprocessing, as in model.image.crop=0.875 "
    "'model.image.mean=[0.485,0.456,0.406]' 'model.image.std=[0.229,0.224,0.225]'."
)


class ImageClassification(Classification):
    main_metric = "top1"

    def __init__(self, source: Source, model: Model) -> None:
        super().__init__(source, model)
        image, file = model.image, (source.described_in or source.path) / "preprocessor_config.json"
        self.pipeline, self.libraries = "images:ImageClassifier", ("pillow",)
        if file.exists() and not image.given:
            self.pipeline = "image_processor:ProcessedImageClassifier"
            self.libraries = ("pillow", "transformers")
        elif not (image.mean and image.std):
            self.only_arrays = f"{source.path} {_NO_PROCESSOR}"
        self.processor_size = _size(file, source.config)
        if source.kind == "checkpoint":
            dims = ("batch", source.config.get("num_channels", 3), "height", "width")
            self.inputs = {"pixel_values": TensorSpec("float32", dims)}
        (name, self.spec), *others = self.inputs.items()
        if others or len(self.spec.dims or "NCHW") != 4:
            raise InputError("An image classifier needs exactly one input, with four axes.")
        self.names = {"pixel_values": name}
        self.channels_last = self.spec.fixed(3) in (1, 3) and self.spec.fixed(1) not in (1, 3)
        channels = self.spec.fixed(3 if self.channels_last else 1) or image.channels or 3
        lengths = {len(values) for values in (image.mean, image.std) if values}
        if lengths - {1, channels} or image.channels not in (None, channels):
            raise InputError(f"The model takes {channels} channel(s); model.image does not fit it.")
        size = (image.size * 2)[:2] if image.size else self.processor_size
        self.usual_shape = (1, *size, channels) if self.channels_last else (1, channels, *size)

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "size": self.processor_size,
            "image": self.model.image.model_dump(),
            "channels_last": self.channels_last,
            "whole_numbers": "int" in self.spec.dtype,
        }

    def samples(self, shapes: Shapes) -> list[Arrays]:
        ((name, shape),), random = shapes.items(), np.random.default_rng(0)
        if "int" in self.spec.dtype:
            return [{name: random.integers(0, 128, shape)}]
        return [{name: random.standard_normal(shape, np.float32)}]

    def raw_sample(self, shapes: Shapes) -> Any:
        return Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8))

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        path = Path(dataset.path or "")
        notes = []
        if path.is_dir():
            files = _visible_files(path)
            found = [file for file in files if _SUFFIXES.fullmatch(file.suffix)]
            rows = selected(_by_class(path, found, dataset.label_column != "none"), dataset)
            if others := sorted({*files} - {*found}):
                notes.append(f"Skipped non-image files: {listing((f.name for f in others), 3)}.")
        else:
            table = read_table(dataset, _COLUMNS)
            rows, notes = table.rows, [*table.notes]
        images, contents = zip(*(_checked(path.parent, row) for row in rows), strict=True)
        return self.labelled(Examples(images, contents=contents, notes=tuple(notes)), rows, dataset)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> Grades:
        grades, pairs = super().grade(predictions, labels), zip(predictions, labels, strict=True)
        top5 = fmean(label in prediction.details["top"] for prediction, label in pairs)
        return replace(grades, metrics=grades.metrics | {"top5": top5})


def _size(file: Path, config: dict[str, Any]) -> tuple[int, ...]:
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    crop = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = crop or settings.get("size") or config.get("image_size", 224)
    if isinstance(size, dict):
        edge = size.get("shortest_edge", 224)
        size = [size.get("height", edge), size.get("width", edge)]
    return (size, size) if isinstance(size, int) else tuple(size)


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


def _checked(folder: Path, row: TableRow) -> tuple[Path | bytes, str]:
    """Checks that the image decodes. Returns its path or bytes, and the hash of its content."""
    (cell,) = row.inputs
    if isinstance(cell, dict):  # as the Hub stores images
        cell = cell.get("bytes") or cell.get("path")
    if not isinstance(cell, bytes):
        cell = folder / text_of(cell, row.place).strip().replace("\\", "/")
    try:
        content = cell if isinstance(cell, bytes) else cell.read_bytes()
        with open_image(content) as image:
            image.draft(None, (1, 1))  # decodes faster, and still detects a truncated file
            image.load()
            eight_bit(image)
    except (OSError, ValueError) as error:
        raise InputError(f"{row.place}: cannot read the image: {error}") from None
    return cell, hashlib.sha256(content).hexdigest()
