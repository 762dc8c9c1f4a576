"""Image classification, with a checkpoint's own image processor."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from transformers import AutoImageProcessor

from .images import ImageClassifier
from .pipeline import Setup


class ProcessedImageClassifier(ImageClassifier):
    def __init__(self, folder: Path, setup: Setup) -> None:
        super().__init__(folder, setup)
        self.processor = AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=self.options["trusted"], use_fast=False
        )

    def pixels(self, image: Image.Image, width: int, height: int) -> NDArray[Any]:
        options: dict[str, Any] = {"input_data_format": "channels_last"}
        if [height, width] != list(self.options["size"]):  # score the size that is timed
            image = ImageOps.fit(image, (width, height))
            options |= {"do_resize": False, "do_center_crop": False}
        (pixels,) = self.processor(np.atleast_3d(np.array(image)), **options)["pixel_values"]
        return np.asarray(pixels).transpose(1, 2, 0)
