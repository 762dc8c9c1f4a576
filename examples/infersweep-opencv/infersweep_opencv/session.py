"""Exports copy this file, so it imports only its library and infersweep.serving."""

import json
from pathlib import Path

import cv2

from infersweep.serving.tensors import Arrays, TensorSpec


class OpenCvSession:
    def __init__(self, folder: Path, threads: int) -> None:
        cv2.setNumThreads(threads)
        about = json.loads((folder / "model.json").read_bytes())
        self.inputs = {name: TensorSpec(*spec) for name, spec in about["inputs"].items()}
        self.outputs = about["outputs"]
        self.net = cv2.dnn.readNetFromONNX(str(folder / "model.onnx"))

    def run(self, inputs: Arrays) -> Arrays:
        for name, array in inputs.items():
            self.net.setInput(array, name)
        return dict(zip(self.outputs, self.net.forward(self.outputs), strict=True))
