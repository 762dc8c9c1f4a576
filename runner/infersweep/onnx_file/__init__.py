"""Reads what an ONNX file declares, without its weights, and refuses one that is not safe."""

import mmap
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message

from infersweep.base.graph_header import GraphHeader
from infersweep.errors import InputError
from infersweep.onnx_file.flow import all_nodes, deciding_inputs, subgraphs
from infersweep.serving.tensors import TensorSpec

__all__ = ["all_nodes", "graph_inputs", "read_onnx", "subgraphs", "tensors", "unzip_maps"]

_LARGE = 4096  # bytes
_QUANTIZED = re.compile("Quantize|Integer|NBits|^Q[A-Z]")


def read_onnx(path: Path) -> GraphHeader:
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
            _merge_without_weights(model, content, 0, len(content))
    except (DecodeError, ValueError, IndexError):
        model.Clear()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not (model.graph.output and model.opset_import):
        raise InputError(
            f"{path} is not an ONNX model, or is cut short. Export or download it again; for a "
            "checkpoint, name its folder."
        )
    graph, inputs = model.graph, graph_inputs(model.graph)
    others = {v.name: _kind(v) for v in graph.output if not v.type.tensor_type.elem_type}
    unzip_maps(graph)
    outputs = {v.name: _spec(v) for v in graph.output if v.type.tensor_type.elem_type}
    if not outputs:
        raise InputError(f"No output of {path} is a tensor. Export it with tensors only.")
    return GraphHeader(
        inputs=inputs,
        outputs=outputs,
        opsets={entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        layers=tuple(node.name for node in graph.node),
        operators=Counter(node.op_type for node in graph.node),
        side_files=_side_files(model, path),
        index_limits=index_limits(graph),
        probability_outputs=tuple(name for name in outputs if _is_probability(graph, name)),
        other_outputs=others,
        deciding_inputs=deciding_inputs(graph, list(inputs)),
        reduced_precision=_reduced_precision(model),
        metadata={entry.key: entry.value for entry in model.metadata_props},
    )


def unzip_maps(graph: onnx.GraphProto) -> None:
    """Removes a scikit-learn classifier's final ZipMap, so that its output is a tensor."""
    outputs = {value.name: value for value in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs:
            name, classes = node.output[0], sum(len(a.ints or a.strings) for a in node.attribute)
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, [name], node.name))
            table = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, classes])
            outputs[name].CopyFrom(onnx.helper.make_value_info(name, table))


def _kind(value: onnx.ValueInfoProto) -> str:
    return str(value.type.WhichOneof("value")).removesuffix("_type")


def _reduced_precision(model: onnx.ModelProto) -> str:
    graphs: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    if any(_QUANTIZED.search(node.op_type) for graph in graphs for node in all_nodes(graph)):
        return "int8"
    halves = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
    return "fp16" if any(tensor.data_type in halves for tensor in tensors(model)) else ""


def _merge_without_weights(message: Any, content: mmap.mmap, at: int, end: int) -> None:
    """Parses a message without its large tensors' data.

    Protobuf cannot skip a field, so this walks the wire format and lets it parse the small fields.
    """

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            value, at = value | (content[at] & 127) << shift, at + 1
            if content[at - 1] < 128:
                return value
        raise DecodeError

    while at < end:
        start, (number, wire_type) = at, divmod(varint(), 8)
        size = {1: 8, 5: 4}.get(wire_type) or varint() * (wire_type == 2)
        if (at := at + size) > end:
            raise DecodeError
        field = message.DESCRIPTOR.fields_by_number.get(number)
        if size > _LARGE and field and field.message_type:
            part = getattr(message, field.name)
            inner = part if isinstance(part, Message) else part.add()
            _merge_without_weights(inner, content, at - size, at)
        elif size <= _LARGE or not isinstance(message, onnx.TensorProto):
            message.MergeFromString(content[start:at])


def graph_inputs(graph: onnx.GraphProto) -> dict[str, TensorSpec]:
    weights = {tensor.name for tensor in graph.initializer}  # old files list these as inputs too
    return {value.name: _spec(value) for value in graph.input if value.name not in weights}


def index_limits(graph: onnx.GraphProto) -> dict[str, int]:
    """For each input that indexes a constant table, such as an embedding, the table's row count."""
    tables = {tensor.name: tensor.dims for tensor in graph.initializer}
    origins, limits = {value.name: value.name for value in graph.input}, dict[str, int]()
    for node in graph.node:
        if node.op_type in ("Cast", "Reshape", "Identity") and node.input[0] in origins:
            origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type == "Gather" and node.input[0] in tables and node.input[1] in origins:
            rows = tables[node.input[0]][next((a.i for a in node.attribute if a.name == "axis"), 0)]
            name = origins[node.input[1]]
            limits[name] = min(rows, limits.get(name, rows))
    return limits


def _is_probability(graph: onnx.GraphProto, name: str) -> bool:
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in ("Identity", "Reshape", "Squeeze", "Flatten", "Cast"):
                return node.op_type in ("Softmax", "Sigmoid")
            name = node.input[0]
    return False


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
    # In the Hub's cache the files are symlinks, so the folder of the targets is allowed too.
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
