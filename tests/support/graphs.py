"""Small ONNX graphs, and what every runtime must do with them."""

import numpy as np
import onnxruntime
import pytest

from infersweep.serving.tensors import RefusedError
from support.tiny_models import graph


def declare(**shapes):
    return ", ".join(f"float{list(shape)} {name}" for name, shape in shapes.items())


def model_of(inputs, *lines, outputs="y", opset=18, **weights):
    results = ", ".join(f"float[] {name}" for name in outputs.split())
    return graph(f"({inputs}) => ({results}) {{ {chr(10).join(lines)} }}", opset, **weights)


INDEXED = {
    "Gather": "y = Gather(table, i)",
    "GatherElements": "y = GatherElements(narrow, i)",
    "GatherND": "y = GatherND(table, i)",
    "ScatterElements": "f = Cast<to=1>(x) y = ScatterElements(table, i, f)",
    "ScatterND": "y = ScatterND(table, i, one)",
}


def indexing(lines):
    weights = {"table": (5, 5), "narrow": (5, 2), "one": (1,), "k": np.int64(2)}
    return model_of("int64[1, 2] x", "i = Add(x, k)", lines, **weights)


def refuses_only_bad_indices(session, model):
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    for bad in (3, -8, 2**30):
        with pytest.raises(RefusedError, match="index outside its table"):
            session.run({"x": np.array([[0, bad]])})
        feed = {"x": np.array([[2, -7]])}
        np.testing.assert_array_equal([*session.run(feed).values()], reference.run(None, feed))
