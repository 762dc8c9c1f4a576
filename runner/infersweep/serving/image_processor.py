"""The pipelines for images, with a checkpoint's own image processor."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import AutoImageProcessor

from .boxes import Detector
from .images import ImageClassifier, ImageEmbedder, Images, Placement
from .pipeline import Setup


class Processed(Images):
    def __init__(self, folder: Path, setup: Setup) -> None:
        super().__init__(folder, setup)
        self.processor = AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=self.options["trusted"], backend="pil"
        )

    def pixels(self, image: Image.Image, width: int, height: int) -> tuple[NDArray[Any], Placement]:
        options = {}
        if [height, width] != list(self.options["size"]):  # score the size that is timed
            image = ImageOps.fit(image, (width, height))
            options = {"do_resize": False, "do_center_crop": False}
        return self.processed(image, **options), Placement(0, 0, width, height)

    def processed(self, image: Image.Image, **options: Any) -> NDArray[Any]:
        values = np.atleast_3d(np.array(image))
        (pixels,) = self.processor(values, input_data_format="channels_last", **options)[
            "pixel_values"
        ]
        return np.asarray(pixels).transpose(1, 2, 0)


class ProcessedImageClassifier(Processed, ImageClassifier):
    pass


class ProcessedImageEmbedder(Processed, ImageEmbedder):
    pass


class ProcessedDetector(Processed, Detector):
    def pixels(self, image: Image.Image, width: int, height: int) -> tuple[NDArray[Any], Placement]:
        """A model that masks padding gets the processor's own size, with zeros around it."""
        across, down = width, height
        if edges := self.options["edges"]:
            own = edges[0] / min(image.size), edges[1] / max(image.size)
            scale = min(*own, width / image.width, height / image.height)
            across, down = (max(1, int(side * scale + 1e-6)) for side in image.size)
        pixels = self.processed(image, size={"height": down, "width": across}, do_pad=False)
        padded = np.pad(pixels, [(0, height - down), (0, width - across), (0, 0)])
        # Such a model gives boxes as shares of the image without its padding.
        return padded, Placement(0, 0, width, height)
