"""Classifies images: a table of paths, or a folder for each class."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from infersweep.backend import Session
from infersweep.digests import digest_files
from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.shapes import Arrays, Shapes
from infersweep.tasks.base import Examples, Prediction, one_shape
from infersweep.tasks.classification import Classifier
from infersweep.tasks.feeding import run_rows
from infersweep.tasks.tables import Row, read_table

_USUAL_COLUMNS = [
    [name] for name in ("image", "image_path", "path", "file", "file_name", "filename")
]
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".avif")


class ImageClassification(Classifier):
    main_metric = "top1"

    def shapes(self, requested: Shapes) -> Shapes:
        channels = self.source.config.get("num_channels", 3)
        example = (1, channels, *self._processor_size)
        shape = one_shape(requested, example, "batch x channels x height x width")
        if shape[1] != channels:
            raise InputError(f"This model takes {channels} channels, not input_shape's {shape[1]}.")
        return {"pixel_values": shape}

    def samples(self, shapes: Shapes) -> list[Arrays]:
        return [{"pixel_values": np.random.default_rng(0).standard_normal(shapes["pixel_values"])}]

    def read(self, dataset: Dataset) -> Examples:
        assert dataset.path is not None
        if not self._processor_file.exists():
            raise InputError(
                f"{self.source.path} has no image processor to read the data with. Save it there "
                "with processor.save_pretrained()."
            )
        if dataset.path.is_dir():
            rows = _read_folders(dataset.path)[: dataset.limit]
        else:
            rows = read_table(dataset, _USUAL_COLUMNS)
        paths = [_checked(dataset.path.parent, row) for row in rows]
        return self.examples(paths, digest_files(paths), rows, dataset)

    def predict(self, examples: Examples, session: Session, shapes: Shapes) -> Iterator[Prediction]:
        processor = self.load_preprocessor("AutoImageProcessor")
        _, channels, height, width = shapes["pixel_values"]

        def row(path: Path) -> Arrays:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file).convert("L" if channels == 1 else "RGB")
            options: dict[str, Any] = {"input_data_format": "channels_last"}
            if (height, width) != self._processor_size:  # score the size that is timed
                image = ImageOps.fit(image, (width, height))
                options |= {"do_resize": False, "do_center_crop": False}
            return {
                "pixel_values": processor(np.atleast_3d(np.array(image)), **options)[
                    "pixel_values"
                ][0]
            }

        for output in run_rows(session, map(row, examples.inputs)):
            yield Prediction(*self.choose(output["logits"]))

    def metrics(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> dict[str, float]:
        pairs = zip(predictions, labels, strict=True)
        return {"top5": fmean(label in prediction.details["top"] for prediction, label in pairs)}

    @property
    def _processor_file(self) -> Path:
        return self.source.path / "preprocessor_config.json"

    @cached_property
    def _processor_size(self) -> tuple[int, int]:
        file = self._processor_file
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        crop = settings.get("do_center_crop", True) and settings.get("crop_size")
        size = crop or settings.get("size") or self.source.config.get("image_size", 224)
        if isinstance(size, dict):
            edge = size.get("shortest_edge", 224)
            size = [size.get("height", edge), size.get("width", edge)]
        return (size, size) if isinstance(size, int) else (size[0], size[1])


def _read_folders(root: Path) -> list[Row]:
    """Takes the classes in turn, so that dataset.limit keeps them all."""
    by_class: dict[str | None, list[Row]] = {}
    for path in sorted(root.rglob("*")):
        parts = path.relative_to(root).parts
        if path.suffix.lower() in _SUFFIXES and not any(part.startswith(".") for part in parts):
            label = parts[0] if len(parts) > 1 else None
            by_class.setdefault(label, []).append(Row(str(path.parent), (str(path),), label))
    if not by_class:
        raise InputError(f"dataset.path: {root} holds no images.")
    if None in by_class and len(by_class) > 1:
        stray = by_class[None][0].inputs[0]
        raise InputError(f"{stray} lies outside the class folders. Move it into one, or away.")
    return [row for row in chain(*zip_longest(*by_class.values())) if row]


def _checked(folder: Path, row: Row) -> Path:
    path = folder / row.inputs[0].strip().replace("\\", "/")
    try:
        Image.open(path).close()
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{row.place}: cannot read the image: {error}") from None
    return path
