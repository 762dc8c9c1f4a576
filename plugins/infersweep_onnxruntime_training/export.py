"""Exports a classifier so that each of its parameters can still be trained."""

import json
from pathlib import Path

import onnx
import torch

from infersweep.errors import UnsupportedError
from infersweep.serving.tensors import Shape
from infersweep_onnx.export import use_plain_masks
from infersweep_pytorch.session import Checkpoint, load_model

_OPSET = 14  # ONNX Runtime cannot differentiate opset 17's LayerNormalization
_MOST_BYTES = 2**31


def export(out: Path, *, model: Path, shape: Shape) -> None:
    """Exports a fixed shape: with dynamic axes, ONNX Runtime's gradients miss broadcasts."""
    use_plain_masks()
    session = Checkpoint(load_model(model, attn_implementation="eager"), "text-classification")
    parameters, names = dict(session.model.named_parameters()), list(session.inputs)
    if sum(weights.nbytes for weights in parameters.values()) >= _MOST_BYTES:
        raise UnsupportedError("ONNX Runtime's training checkpoint holds under 2 GB of weights.")
    ones = torch.ones(shape, dtype=torch.long)
    sample = {name: ones * (name != "token_type_ids") for name in names}
    torch.onnx.export(
        session.model,
        (),
        out / "model.onnx",
        kwargs=sample,
        input_names=names,
        output_names=["logits"],
        opset_version=_OPSET,
        dynamo=False,
        do_constant_folding=False,
        keep_initializers_as_inputs=True,  # else equal parameters are merged into one
    )
    exported = onnx.load(out / "model.onnx")
    del exported.graph.input[len(names) :]
    onnx.save(exported, out / "model.onnx")
    trained = [tensor.name for tensor in exported.graph.initializer if tensor.name in parameters]
    (out / "trained.json").write_text(json.dumps(trained))
