"""Reads a .pt2 from torch.export without PyTorch, and makes a copy that is safe to load.

torch.export.load unpickles the example inputs, evaluates size expressions and guards, imports the
types of the outputs, and turns the graph's names into Python code. So the copy has no examples or
guards and takes plain tuples, and any other text must be a plain name unless the file is trusted.
"""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

from infersweep.base.graph_header import GraphHeader
from infersweep.errors import InputError
from infersweep.serving.tensors import TensorSpec

_PROGRAM, _SIGNATURE = "model.pt2", "signature.json"
_GRAPH, _EXAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_PAYLOADS = {f"data/{kind}/model_{kind}_config.json" for kind in ("weights", "constants")}
_ABOUT = ("archive_format", "archive_version", "byteorder", ".data/version")
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 8: "float64"}
_DTYPES |= {7: "float32", 12: "bool", 13: "float32"}  # NumPy has no bfloat16
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
_SAFE = {
    "target": r"torch\.ops\.(?!aten\.(from_file|save)\b)\w+\.\w+(\.[A-Za-z]\w*)?|torch\._?sym_\w+"
    r"|_operator\.(?!call|\w*getter|method)[a-z]\w*|math\.[a-z]\w*",
    "expr_str": r"([A-Z]\w*+(?=\()|'[a-z]+\d+'|[a-z_]+=\w+|true|false"
    r"|[-\d.]+(?![a-zA-Z_])|[(), ])*+",
    "path_name": r"(weight|tensor)_\d+",  # other names are loaded as pickles
    "as_string": r"(?s).*",
}
_PLAIN_NAME = r"[\w.+-]*"
_GUARD = re.compile(r"(shapes\['\w+'\]\[\d+\]|\d+|and|or|not|max|min|[-+*/%<>=!(), ])++")


def is_program(path: Path) -> bool:
    return any(name.endswith("/archive_format") for name in _members(path))


def conversion_advice(path: Path) -> InputError:
    """For a file that PyTorch saved in another way."""
    export = "torch.export.save(torch.export.export({}, (example,)), 'model.pt2')"
    if any(name.endswith("/constants.pkl") for name in _members(path)):
        what = "is TorchScript, which can run code"
        first = "from torch._export.converter import TS2EPConverter"
        converted = f"TS2EPConverter(torch.jit.load({str(path)!r}).eval(), (example,)).convert()"
        second = f"torch.export.save({converted}, 'model.pt2')"
    elif path.suffix == ".pt2":
        return InputError(f"{path} is cut short, or older than PyTorch 2.9. Export it again.")
    else:
        what = "holds weights without the model's code"
        reader = "safetensors.torch.load_file" if path.suffix == ".safetensors" else "torch.load"
        first = f"model.load_state_dict({reader}({str(path)!r}))"
        second = export.format("model.eval()")
    advice = f" If it is part of a checkpoint, name the folder: {path.parent}."
    return InputError(
        f"{path} {what}.{advice * (path.parent / 'config.json').exists()} Make a .pt2 of it, where "
        f"`example` is one input, and give model.source=model.pt2:\n    {first}\n    {second}"
    )


def read_header(path: Path, trusted: bool) -> GraphHeader:
    with _opened(path, trusted) as (_, _, program):
        graph = program["graph_module"]["graph"]
        inputs, outputs = _input_names(program), _output_names(program)
        tensors, nodes = graph["tensor_values"], graph["nodes"]
        operators = Counter(_operator(node) for node in nodes)
        makers = {_tensor(one): _operator(node) for node in nodes for one in node["outputs"]}
        limits = {}
        for node in nodes:
            given = {one["name"]: one["arg"] for one in node["inputs"]}
            if _operator(node) == "embedding" and (ids := _tensor(given["indices"])) in inputs:
                limits[ids] = tensors[_tensor(given["weight"])]["sizes"][0]["as_int"]
            trains = (given.get("training") or given.get("train") or {}).get("as_bool")
            if trains and given.get("p") != {"as_float": 0}:
                raise InputError(
                    f"{path} was exported in training mode, so its {_operator(node)} acts as in "
                    "training. Export it again after model.eval()."
                )
        named = {name: value for name, value in outputs if value}
        return GraphHeader(
            inputs={name: _spec(tensors[name]) for name in inputs if name},
            outputs={name: _spec(tensors[value]) for name, value in named.items()},
            operators=operators,
            index_limits=limits,
            probability_outputs=tuple(
                name for name, value in named.items() if makers.get(value) in ("softmax", "sigmoid")
            ),
            example_shapes={n: tuple(map(_hint, tensors[n]["sizes"])) for n in inputs if n},
        )


def save_flat(path: Path, folder: Path, trusted: bool) -> None:
    """Writes a program from and to plain tuples, and beside it what they hold."""
    with (
        _opened(path, trusted) as (archive, root, program),
        ZipFile(folder / _PROGRAM, "w") as copy,
    ):
        inputs, outputs = _input_names(program), _output_names(program)
        tensors = program["graph_module"]["graph"]["tensor_values"]
        signature = {
            "inputs": {name: vars(_spec(tensors[name])) for name in inputs if name},
            "outputs": [name if value else None for name, value in outputs],
            "guards": list(_guards(program, inputs)),
        }
        (folder / _SIGNATURE).write_text(json.dumps(signature))
        copy.writestr(f"model/{_GRAPH}", json.dumps(_flat(program, len(inputs), len(outputs))))
        copy.writestr(f"model/{_EXAMPLES}", b"")
        names = set(_ABOUT)
        for name in _PAYLOADS:
            payloads = _read(archive, root + name)
            copy.writestr(f"model/{name}", json.dumps(payloads))
            home = name.rpartition("/")[0]
            names |= {f"{home}/{one['path_name']}" for one in payloads["config"].values()}
        for name in sorted(names):
            target = copy.open(f"model/{name}", "w", force_zip64=True)
            with archive.open(root + name) as source, target:
                shutil.copyfileobj(source, target)


@contextmanager
def _opened(path: Path, trusted: bool) -> Iterator[tuple[ZipFile, str, dict[str, Any]]]:
    """The archive, the name of its one folder, and its program."""
    try:
        with ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0] + "/"
            program = _read(archive, root + _GRAPH)
            parts = [_flat(program, 0, 0), *(_read(archive, root + name) for name in _PAYLOADS)]
            if not trusted and (risk := next(_risks(parts, ""), None)):
                raise InputError(
                    f"{path} holds {risk}, which could run code when it is loaded. If you trust "
                    "it, add model.trust=true."
                )
            yield archive, root, program
    except (BadZipFile, LookupError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read {path} ({type(error).__name__}: {error}). Save it with torch.export.save "
            "of PyTorch 2.9 or later. A package from AOTInductor holds no graph to sweep."
        ) from None


def _members(path: Path) -> list[str]:
    if path.suffix.lower() == ".onnx" or not is_zipfile(path):
        return []
    with ZipFile(path) as archive:
        return archive.namelist()


def _read(archive: ZipFile, name: str) -> Any:
    def portable(record: dict[str, Any]) -> dict[str, Any]:
        if record.keys() == {"type", "index"}:  # a device
            return {"type": "cpu", "index": None}
        return record | {"metadata": {}} if "metadata" in record else record

    return json.loads(archive.read(name), object_hook=portable)


def _flat(program: dict[str, Any], inputs: int, outputs: int) -> dict[str, Any]:
    def container(kind: str, children: list[Any], context: str = "null") -> dict[str, Any]:
        return {"type": f"builtins.{kind}", "context": context, "children_spec": children}

    given = [container("tuple", [_LEAF] * inputs), container("dict", [], "[]")]
    signature: dict[str, Any] = {"inputs": [], "outputs": [], "forward_arg_names": None}
    for key, children in ("in_spec", given), ("out_spec", [_LEAF] * outputs):
        signature[key] = json.dumps([1, container("tuple", children)])
    calls = [{"fqn": "", "signature": signature}] if outputs else []
    module = program["graph_module"] | {
        "module_call_graph": calls,
        "treespec_namedtuple_fields": {},
    }
    return program | {"graph_module": module, "guards_code": []}


def _risks(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _risks(name, "")
            yield from _risks(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from _risks(part, key)
    elif key == "use_pickle" and value:
        yield "a pickle"
    elif isinstance(value, str) and not re.fullmatch(_SAFE.get(key, _PLAIN_NAME), value):
        yield f"the text {value!r:.60}"


def _input_names(program: dict[str, Any]) -> list[str]:
    """Each argument's name. It is empty for a constant, such as a flag."""
    specs = program["graph_module"]["signature"]["input_specs"]
    return [
        spec["user_input"]["arg"]["as_tensor"]["name"] if "user_input" in spec else ""
        for spec in specs
        if spec.keys() & {"user_input", "constant_input"}
        if "constant_input" in spec or "as_none" not in spec["user_input"]["arg"]
    ]


def _output_names(program: dict[str, Any]) -> list[tuple[str, str]]:
    """Each output's name, which is its key in a returned dict, and its tensor's in the graph."""

    def paths(tree: dict[str, Any]) -> Iterator[list[str]]:
        keys = json.loads(tree["context"]) if str(tree["context"]).startswith("[") else None
        for number, child in enumerate(tree["children_spec"]):
            key = keys[number] if keys and isinstance(keys[number], str) else str(number)
            yield from ([key, *path] for path in paths(child))
        if not tree["type"]:
            yield []

    module = program["graph_module"]
    _, tree = json.loads(module["module_call_graph"][0]["signature"]["out_spec"])
    names = ("_".join(path) for path in paths(tree))
    specs = (
        one["user_output"] for one in module["signature"]["output_specs"] if "user_output" in one
    )
    return [
        (name if name[:1].isalpha() else f"output_{name}".strip("_"), _tensor(spec["arg"]))
        for name, spec in zip(names, specs, strict=True)
    ]


def _guards(program: dict[str, Any], inputs: list[str]) -> Iterator[str]:
    """The conditions on sizes under which the graph is the model, as plain arithmetic."""

    def shape(match: re.Match[str]) -> str:
        name = "_".join(re.findall(r"\w+", match[1])).lower()
        return f"shapes[{name!r}]" if name in inputs else match[0]

    for guard in program.get("guards_code", ()):
        if _GUARD.fullmatch(plain := re.sub(r"L((?:\[[^]]+\])+)\.size\(\)", shape, guard)):
            yield plain


def _operator(node: dict[str, Any]) -> str:
    return str(node["target"].removeprefix("torch.ops.").split(".")[1])


def _tensor(argument: dict[str, Any]) -> str:
    return str(argument.get("as_tensor", {}).get("name", ""))


def _spec(tensor: dict[str, Any]) -> TensorSpec:
    def dim(size: dict[str, Any]) -> int | str:
        if "as_int" in size:
            return int(size["as_int"])
        symbol = re.match(r"Symbol\('(\w+)'", size["as_expr"]["expr_str"])
        return symbol[1] if symbol else "?"

    return TensorSpec(_DTYPES[tensor["dtype"]], tuple(map(dim, tensor["sizes"])))


def _hint(size: dict[str, Any]) -> int:
    return int((size["as_expr"]["hint"] if "as_expr" in size else size)["as_int"])
