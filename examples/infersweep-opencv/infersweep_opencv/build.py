"""OpenCV reads ONNX as it is, but does not tell what a model takes."""

import json
from pathlib import Path

from infersweep.cache import link_files
from infersweep.onnx_file import read_onnx


def describe(out: Path, *, model: Path) -> None:
    link_files(model, out)
    header = read_onnx(model / "model.onnx")
    inputs = {name: [spec.dtype, spec.dims] for name, spec in header.inputs.items()}
    (out / "model.json").write_text(json.dumps({"inputs": inputs, "outputs": [*header.outputs]}))
