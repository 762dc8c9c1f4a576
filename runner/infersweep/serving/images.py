"""The pipelines for images, with the preprocessing that model.image or timm describes."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from .classes import Classifier
from .pipeline import Outputs, Pipeline, Prediction, Row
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


class Placement(NamedTuple):
    """Where the whole resized image lies on the model's input. It may reach over the edges."""

    left: int
    top: int
    width: int
    height: int


class Images(Pipeline):
    """A row's context is its Placement, and the size of the upright image."""

    def encode(self, example: Any) -> list[Row]:
        last = self.options["channels_last"]
        shape = list(self.setup.shape[1:])
        channels, height, width = np.roll(shape, 1).tolist() if last else shape
        opened = open_image(example)
        upright = ImageOps.exif_transpose(opened)
        upright.format = opened.format
        image = eight_bit(upright).convert("L" if channels == 1 else "RGB")
        pixels, place = self.pixels(image, width, height)
        arrays = {"pixel_values": pixels if last else pixels.transpose(2, 0, 1)}
        return [Row(arrays, (place, image.size))]

    def pixels(self, image: Image.Image, width: int, height: int) -> tuple[NDArray[Any], Placement]:
        """The resized and normalised image, as [height, width, channel]."""
        recipe = self.options["image"]  # older exports lack the keys that are read with `get`
        place, fill = _placement(recipe, image.size, width, height), recipe.get("fill", 0)
        canvas = Image.new(image.mode, (width, height), (fill,) * len(image.getbands()))
        method = Image.Resampling[recipe["interpolation"].upper()]
        canvas.paste(image.resize(place[2:], method), place[:2])
        values = np.atleast_3d(np.asarray(canvas, np.float32))[..., :: -1 if recipe["bgr"] else 1]
        mean, std = (np.array(recipe[key], np.float32) * 255 for key in ("mean", "std"))
        pixels: NDArray[Any] = (values - mean) / std
        return pixels.round() if self.options["whole_numbers"] else pixels, place


def _placement(recipe: dict[str, Any], size: tuple[int, int], width: int, height: int) -> Placement:
    if mode := recipe.get("crop_mode"):  # timm rounds down, both the enlarged size and the image's
        across, down = (int(side / recipe["crop"]) for side in (width, height))
        if mode == "center" and size[0] * down > size[1] * across:
            across = down * size[0] // size[1]
        elif mode == "center":
            down = across * size[1] // size[0]
    elif recipe["pad"] or recipe["crop"]:
        scales = width / size[0], height / size[1]
        scale = min(scales) if recipe["pad"] else max(scales) / recipe["crop"]
        across, down = (max(1, round(side * scale)) for side in size)
    else:
        across, down = width, height
    if not recipe.get("centered", True):
        return Placement(0, 0, across, down)
    return Placement(round((width - across) / 2), round((height - down) / 2), across, down)


class ImageClassifier(Images, Classifier):
    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        return Prediction(*self.choose(rows[0][1][0]))


def embedding(states: NDArray[Any], channels_last: bool) -> NDArray[Any]:
    """An image's embedding, from an output that the graph may not have pooled."""
    if states.ndim == 3:  # a map of features
        return np.asarray(states.mean((0, 1) if channels_last else (1, 2)))
    return states[0] if states.ndim == 2 else states  # the class token comes first


class ImageEmbedder(Images):
    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        return Prediction(embedding(rows[0][1][0], self.options["channels_last"]).tolist())

    def present(self, prediction: Prediction) -> Any:
        return {"embedding": prediction.answer}
