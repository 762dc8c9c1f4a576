"""Image classification, with the manifest's own preprocessing."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from infersweep.serving.classes import Classifier
from infersweep.serving.pipeline import Outputs, Prediction, Row
from infersweep.serving.tensors import RefusedError


def open_image(source: Any) -> Image.Image:
    """From a path, a file's bytes, or an image."""
    if isinstance(source, Image.Image):
        return source
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    except (OSError, Image.DecompressionBombError) as error:
        raise RefusedError(f"Cannot read the image: {error}") from None


class ImageClassifier(Classifier):
    def encode(self, example: Any) -> list[Row]:
        last = self.options["channels_last"]
        shape = list(self.setup.shape[1:])
        channels, height, width = np.roll(shape, 1).tolist() if last else shape
        image = ImageOps.exif_transpose(open_image(example)).convert(
            "L" if channels == 1 else "RGB"
        )
        pixels = self.pixels(image, width, height)
        return [Row({"pixel_values": pixels if last else pixels.transpose(2, 0, 1)})]

    def pixels(self, image: Image.Image, width: int, height: int) -> NDArray[Any]:
        """[height, width, channel]"""
        recipe = self.options["image"]
        method = Image.Resampling[recipe["interpolation"].upper()]
        if recipe["pad"]:
            image = ImageOps.pad(image, (width, height), method)
        elif recipe["crop"]:
            scale = max(width / image.width, height / image.height) / recipe["crop"]
            image = image.resize([round(side * scale) for side in image.size], method)
            left, top = round((image.width - width) / 2), round((image.height - height) / 2)
            image = image.crop((left, top, left + width, top + height))
        else:
            image = image.resize((width, height), method)
        values = np.atleast_3d(np.asarray(image, np.float32))[..., :: -1 if recipe["bgr"] else 1]
        mean, std = (np.array(recipe[key], np.float32) * 255 for key in ("mean", "std"))
        pixels: NDArray[Any] = (values - mean) / std
        return pixels.round() if self.options["whole_numbers"] else pixels

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        return Prediction(*self.choose(rows[0][1][0]))
