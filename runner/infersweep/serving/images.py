"""Image classification, with the preprocessing that model.image describes."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from .classes import Classifier
from .pipeline import Outputs, Prediction, Row
from .tensors import RefusedError


def open_image(source: Any) -> Image.Image:
    """Opens a path or a file's bytes. An image is returned as it is."""
    if isinstance(source, Image.Image):
        return source
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
    except (OSError, Image.DecompressionBombError) as error:
        raise RefusedError(f"Cannot read the image: {error}") from None


def eight_bit(image: Image.Image) -> Image.Image:
    """Makes the image opaque and 8-bit. Pillow's conversion would clip deeper pixels to white."""
    if image.mode[0] in "IF":
        values = np.asarray(image)
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            white = 65535
        else:  # these modes have no stated range
            white = 1 if image.mode == "F" and values.max() <= 1 else 255
        if not 0 <= values.min() <= values.max() <= white:
            raise RefusedError(
                f"Its pixels run from {values.min():g} to {values.max():g}, and it does not say "
                "which value is white. Save it with 8 or 16 bits a channel."
            )
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if not image.has_transparency_data:
        return image
    # Transformers and torchvision drop the transparency, so models were trained without it.
    image = image.convert("RGBA")
    *colours_vary, alpha_varies = (len(set(band.getextrema())) > 1 for band in image.split())
    if alpha_varies and not any(colours_vary):
        raise RefusedError(
            "The picture is only in its transparency, which a model does not see. Save it on a "
            "background."
        )
    return image.convert("RGB")


class ImageClassifier(Classifier):
    def encode(self, example: Any) -> list[Row]:
        last = self.options["channels_last"]
        shape = list(self.setup.shape[1:])
        channels, height, width = np.roll(shape, 1).tolist() if last else shape
        opened = open_image(example)
        upright = ImageOps.exif_transpose(opened)
        upright.format = opened.format
        image = eight_bit(upright).convert("L" if channels == 1 else "RGB")
        pixels = self.pixels(image, width, height)
        return [Row({"pixel_values": pixels if last else pixels.transpose(2, 0, 1)})]

    def pixels(self, image: Image.Image, width: int, height: int) -> NDArray[Any]:
        """The resized and normalised image, as [height, width, channel]."""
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
