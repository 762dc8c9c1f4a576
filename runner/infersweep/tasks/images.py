"""What the image tasks share: how an image becomes pixels, and generated images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source, settings_in
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Task
from infersweep.tasks.data.images import Picture, image_table, picture
from infersweep.tasks.data.tables import Table

_NO_PROCESSOR = (
    "has no image processor. Describe its preprocessing, as in model.image.crop=0.875 "
    "'model.image.mean=[0.485,0.456,0.406]' 'model.image.std=[0.229,0.224,0.225]'."
)


class ImageTask(Task):
    own_pipeline: ClassVar[str]
    """The pipeline without an image processor. image_processor.py has its twin, `Processed...`."""

    def __init__(self, source: Source, model: Model) -> None:
        super().__init__(source, model)
        image, self.processor = model.image, _processor_settings(source.described_in)
        self.pipeline, self.libraries = self.own_pipeline, ("pillow",)
        self.recipe = image.model_dump()
        if not image.given and (timm := source.config.get("pretrained_cfg")):
            self.recipe |= _timm_recipe(timm)
        elif not image.given and self.processor:
            self.pipeline = f"image_processor:Processed{self.own_pipeline.partition(':')[2]}"
            self.libraries = ("pillow", "transformers")
        if "transformers" not in self.libraries and not (
            self.recipe["mean"] and self.recipe["std"]
        ):
            self.only_arrays = f"{source.path} {_NO_PROCESSOR}"
        self.processor_size = _size(self.processor, source.config)
        if not source.header:
            dims = ("batch", source.config.get("num_channels", 3), "height", "width")
            self.inputs = {"pixel_values": TensorSpec("float32", dims)}
        (name, self.spec), *others = self.inputs.items()
        if others or len(self.spec.dims or "NCHW") != 4:
            raise InputError(
                f"{source.task} needs exactly one input, with four axes. To run this model on "
                "plain tensors, set model.task=tensors."
            )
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
            "image": self.recipe,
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

    def read_images(self, dataset: Dataset) -> tuple[Table, list[Picture]]:
        self.require_pipeline()
        table, folder = image_table(dataset), Path(dataset.path or "").parent
        return table, [picture(folder, row.inputs[0], row.place) for row in table.rows]


def examples_of(pictures: Sequence[Picture], notes: tuple[str, ...] = ()) -> Examples:
    sources, contents, _ = zip(*pictures, strict=True)
    return Examples(sources, contents=contents, notes=notes)


def _processor_settings(folder: Path | None) -> dict[str, Any]:
    if not folder:
        return {}
    nested = settings_in(folder / "processor_config.json").get("image_processor")
    return nested or settings_in(folder / "preprocessor_config.json")


def _timm_recipe(settings: dict[str, Any]) -> dict[str, Any]:
    """What timm's own `create_transform` does at evaluation."""
    if (mode := settings.get("crop_mode", "center")) not in ("center", "squash"):
        return {}
    normalisation = {key: settings.get(key) for key in ("mean", "std")}
    crop = {"crop": settings.get("crop_pct") or 0.875, "crop_mode": mode}
    return {"interpolation": settings.get("interpolation", "bicubic"), **crop, **normalisation}


def _size(settings: dict[str, Any], config: dict[str, Any]) -> tuple[int, ...]:
    crop = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = crop or settings.get("size") or config.get("image_size", 224)
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or 224
        size = [size.get(key) or size.get(f"max_{key}") or edge for key in ("height", "width")]
    return (size, size) if isinstance(size, int) else tuple(size)
