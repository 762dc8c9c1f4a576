"""Writes the converter's config.ini from a manifest."""

import configparser
import io
from collections.abc import Sequence

from infersweep.backend import Options
from infersweep.manifest import OPEN, Manifest, UserPath
from infersweep.serving.tensors import Shape, Shapes, format_shape

FILE, SECTION = "config.ini", "ascend_context"
AOE = "subgraph tuning, operator tuning"
MODES = {"fp32": "enforce_fp32", "fp16": "enforce_fp16"}
_IMAGES: dict[tuple[bool, ...], str] = {
    (False, False, True, True): "NCHW",
    (False, True, True, False): "NHWC",
}
_GEARS_ONLY = "MindSpore Lite converts gears for Ascend only if"
_ONE_SHAPE = "Leave out dynamic_dims, and sweep input_shape for a file of each shape."
Sections = dict[str, dict[str, str]]


class AscendOptions(Options):
    aoe: bool | None = None
    """tune subgraphs and operators with Ascend's AOE"""
    config_path: UserPath | None = None
    """a config.ini to read into the manifest"""
    config: Sections | None = None
    """more lines for config.ini, by section"""


def gear_refusal(gears: Sequence[Shapes]) -> str:
    """Why the converter of MindSpore Lite 2.0 would reject these gears, if it would."""
    if len(gears) == 1:
        return ""
    inputs = _dynamic_shapes(gears)
    sizes = {tuple(open_sizes(dims, gear[name]) for gear in gears) for name, dims in inputs.items()}
    for name, shape in inputs.items():
        if OPEN not in shape:
            need = "every input varies"
        elif len(shape) != 4:
            need = "every input has 4 axes"
        elif shape.count(OPEN) != (1 if shape[0] == OPEN else 2):
            need = "either the batch varies, or an image's height and width"
        else:
            continue
        return f"{_GEARS_ONLY} {need}, and {name} is {format_shape(shape)}. {_ONE_SHAPE}"
    return f"{_GEARS_ONLY} all inputs take the same sizes. {_ONE_SHAPE}" if len(sizes) > 1 else ""


def write_config(manifest: Manifest, gears: Sequence[Shapes]) -> str:
    options = AscendOptions(**manifest.backend.options)
    inputs = _dynamic_shapes(gears)
    lines = {"input_format": layout(inputs)} if layout(inputs) else {}
    lines["input_shape"] = ";".join(f"{name}:{_listed(shape)}" for name, shape in inputs.items())
    if len(gears) > 1:
        lines["dynamic_dims"] = ";".join(
            ",".join(_listed(open_sizes(shape, gear[name])) for gear in gears)
            for name, shape in inputs.items()
        )
    lines["precision_mode"] = MODES[manifest.precision]
    lines |= {"aoe_mode": f'"{AOE}"'} if options.aoe else {}
    parser, text = ini_parser(), io.StringIO()
    parser.read_dict({SECTION: lines})
    parser.read_dict(options.config or {})
    parser.write(text, space_around_delimiters=False)
    return text.getvalue().strip() + "\n"


def ini_parser() -> configparser.ConfigParser:
    parser = configparser.ConfigParser(
        delimiters="=", inline_comment_prefixes="#", interpolation=None
    )
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    return parser


def _dynamic_shapes(gears: Sequence[Shapes]) -> Shapes:
    """The inputs' shapes, with -1 for each axis that varies between gears."""
    axes = {name: zip(*(gear[name] for gear in gears), strict=True) for name in gears[0]}
    return {
        name: tuple(s[0] if len(set(s)) == 1 else OPEN for s in sizes)
        for name, sizes in axes.items()
    }


def open_sizes(marked: Shape, shape: Shape) -> Shape:
    return tuple(size for mark, size in zip(marked, shape, strict=True) if mark == OPEN)


def layout(inputs: Shapes) -> str:
    """The converter's input_format, which it needs unless only the batch varies."""
    marks = {
        tuple(size == OPEN for size in shape) for shape in inputs.values() if OPEN in shape[1:]
    }
    return _IMAGES.get(marks.pop(), "ND") if len(marks) == 1 else "ND" * bool(marks)


def _listed(sizes: Shape) -> str:
    return f"[{','.join(map(str, sizes))}]"
