"""Reads what an ONNX file declares, and refuses one that cannot be run safely."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from infersweep.errors import InputError
from infersweep.shapes import TensorSpec


@dataclass(frozen=True)
class OnnxHeader:
    inputs: dict[str, TensorSpec]
    side_files: tuple[Path, ...]


def read_onnx(path: Path) -> OnnxHeader:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (DecodeError, OSError):
        model = onnx.ModelProto()
    if not (model.graph.output and model.opset_import):
        raise InputError(
            f"{path} is not an ONNX model, or is cut short. Export or download it again; for a "
            "checkpoint, name its folder."
        )
    return OnnxHeader(graph_inputs(model.graph), _side_files(model, path))


def graph_inputs(graph: onnx.GraphProto) -> dict[str, TensorSpec]:
    weights = {tensor.name for tensor in graph.initializer}  # old files list these as inputs too
    return {value.name: _spec(value) for value in graph.input if value.name not in weights}


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise InputError(f"The model's {value.name} is not a tensor. Export it with tensors only.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
    dims = tuple(d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim)
    return TensorSpec(dtype, dims if tensor.HasField("shape") else None)


def tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Every tensor in a model: weights, attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for part in [value] if isinstance(value, Message) else value:
                    yield from tensors(part)


def _side_files(model: onnx.ModelProto, path: Path) -> tuple[Path, ...]:
    needed_bytes: dict[str, int] = {}
    for tensor in tensors(model):
        if onnx.external_data_helper.uses_external_data(tensor):
            info = onnx.external_data_helper.ExternalDataInfo(tensor)
            end = (info.offset or 0) + (info.length or 0)
            needed_bytes[info.location] = max(end, needed_bytes.get(info.location, 0))
    # In a download cache the model is a link, and its side files lie beside the link's target.
    homes = (path.parent.resolve(), path.resolve().parent)
    for location, size in needed_bytes.items():
        file = path.parent / location
        escapes = Path(location).is_absolute() or ".." in Path(location).parts
        if escapes or not any(map(file.resolve().is_relative_to, homes)):
            raise InputError(
                f"{path} keeps weights outside its own folder, in {location}. Save it again with "
                "its external data beside it."
            )
        if not file.is_file() or file.stat().st_size < size:
            raise InputError(f"{path} keeps weights in {file}, which is missing or cut short.")
    return tuple(path.parent / location for location in sorted(needed_bytes))
