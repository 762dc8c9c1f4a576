"""Reads an existing config.ini into a manifest."""

import configparser
import re
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

from infersweep.errors import InputError, in_brief
from infersweep.manifest import MAX_GEARS, OPEN, UNNAMED, Manifest, parse_shapes
from infersweep.serving.tensors import Shape, Shapes, format_shape
from infersweep_mindspore_lite.ascend import (
    AOE,
    MODES,
    SECTION,
    AscendOptions,
    Sections,
    ini_parser,
    layout,
    open_sizes,
)

_PRECISIONS = {mode: precision for precision, mode in MODES.items()} | {
    "preferred_fp32": "fp32",
    "enforce_origin": "fp32",
    "preferred_optimal": "fp16",
}


def with_config(manifest: Manifest) -> Manifest:
    """Merges the file at `backend.config_path` into the manifest. A conflict is an error."""
    options = manifest.backend.options_as(AscendOptions)
    changes: dict[str, Any] = {}
    if path := options.config_path:
        if options.config:
            raise InputError("Give backend.config_path or backend.config, not both.")
        try:
            changes, options = _read(path, manifest, options)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    merged = {"aoe": options.aoe or None, "config": options.config, "config_path": None}
    return manifest.replace(backend=manifest.backend.replace(**merged), **changes)


def _read(
    path: Path, manifest: Manifest, options: AscendOptions
) -> tuple[dict[str, Any], AscendOptions]:
    sections = _sections(path)
    lines = {key.lower(): value for key, value in sections[SECTION].items()}
    changes: dict[str, Any] = {}

    def value_of(key: str) -> str:
        return lines.get(key, "").strip("\"'")

    def conflict(key: str, setting: str) -> InputError:
        return InputError(f"{key}={lines[key]} conflicts with the manifest's {setting}. Drop one.")

    shapes = parse_shapes(value_of("input_shape")) if value_of("input_shape") else {}
    gears = _gears(value_of("dynamic_dims"), shapes) if value_of("dynamic_dims") else None
    if shapes:
        changes["input_shape"] = {name: format_shape(shape) for name, shape in shapes.items()}
        for name, shape in parse_shapes(manifest.input_shape).items():
            others = [one for key, one in shapes.items() if name in (key, UNNAMED)]
            if not any(_fits(shape, other, gears) for other in others):
                raise conflict("input_shape", f"input_shape={manifest.input_shape}")
        if not gears and any(OPEN in shape for shape in shapes.values()) and manifest.input_shape:
            del changes["input_shape"]  # the manifest gives the sizes that the file leaves open
        if manifest.dynamic_dims and not any(OPEN in shape for shape in shapes.values()):
            raise conflict("input_shape", "dynamic_dims")
    if gears:
        manifest_gears = manifest.dynamic_dims
        if manifest_gears and not _same_gears(manifest_gears, gears, shapes):
            listed = [list(gear) for gear in manifest_gears]
            raise conflict("dynamic_dims", f"dynamic_dims={listed}")
        changes["dynamic_dims"] = gears
    if mode := value_of("precision_mode"):
        if mode not in _PRECISIONS:
            raise InputError(
                f"precision_mode cannot be {mode}. Use one of {', '.join(_PRECISIONS)}."
            )
        if "precision" in manifest.model_fields_set and manifest.precision != _PRECISIONS[mode]:
            raise conflict("precision_mode", f"precision={manifest.precision}")
        changes["precision"] = _PRECISIONS[mode]
    is_full_aoe = re.sub(r"\s", "", value_of("aoe_mode")) == re.sub(r"\s", "", AOE)
    if value_of("aoe_mode") and options.aoe not in (None, is_full_aoe or None):
        raise conflict("aoe_mode", f"backend.aoe={str(options.aoe).lower()}")
    is_on_cpu = manifest.device == "cpu"  # on the CPU, the graph gives the input layout
    absorbed = {
        "input_shape": True,
        "dynamic_dims": True,
        "precision_mode": mode in MODES.values() or is_on_cpu,
        "aoe_mode": is_full_aoe,
        "input_format": is_on_cpu or value_of("input_format").upper() == layout(shapes),
    }
    sections[SECTION] = {
        key: lines[key] for key in lines if value_of(key) and not absorbed.get(key)
    }
    rest = {name: entries for name, entries in sections.items() if entries}
    return changes, AscendOptions(aoe=options.aoe or is_full_aoe, config=rest or None)


def _sections(path: Path) -> Sections:
    parser = ini_parser()
    try:
        # An indented line would continue the one before.
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
        has_header = any(line.startswith("[") for line in lines)
        parser.read_file(lines if has_header else [f"[{SECTION}]", *lines], path.name)
    except OSError as error:
        raise InputError(f"Cannot read the file: {error.strerror}.") from None
    except UnicodeError:
        raise InputError("The file is not UTF-8. Save it as UTF-8.") from None
    except configparser.Error as error:
        raise InputError(in_brief(error)) from None
    if not parser.has_section(SECTION) or not parser[SECTION]:
        raise InputError(f"The file has no settings under [{SECTION}].")
    return {name: dict(parser[name]) for name in parser.sections()}


def _gears(text: str, shapes: Shapes) -> tuple[Shape, ...]:
    """Parses dynamic_dims: a group per input, a bracket per gear, and a size or range per -1."""
    size = r"[1-9]\d{0,8}(~[1-9]\d{0,8})?"
    bracket, groups = rf"\[{size}(,{size})*\]", []
    for group in re.sub(r"\s", "", text).strip(";").split(";"):
        if not re.fullmatch(rf"{bracket}(,{bracket})*", group):
            raise InputError(f"dynamic_dims={text:.80} must be like [1],[2] or [64,64],[128,128].")
        gears = (gear for sizes in re.findall(r"\[(.*?)\]", group) for gear in _expanded(sizes))
        groups.append(list(islice(gears, MAX_GEARS + 1)))
    if len(groups[0]) > MAX_GEARS:
        raise InputError(f"dynamic_dims has over {MAX_GEARS} gears, the limit.")
    counts = [shape.count(OPEN) for shape in shapes.values() if OPEN in shape]
    groups *= len(counts) if len(groups) == 1 else 1
    if not counts or [{*map(len, group)} for group in groups] != [{count} for count in counts]:
        raise InputError("Each gear of dynamic_dims needs a size for each -1 of input_shape.")
    if len(set(map(len, groups))) > 1:
        raise InputError("Each input needs as many gears in dynamic_dims as the others.")
    is_shared = all(group == groups[0] for group in groups)
    joined = groups[0] if is_shared else (sum(gear, ()) for gear in zip(*groups, strict=True))
    return tuple(dict.fromkeys(joined))


def _expanded(sizes: str) -> "product[Shape]":
    ends = [[int(end) for end in size.split("~")] for size in sizes.split(",")]
    if any(size[0] > size[-1] for size in ends):
        raise InputError(f"dynamic_dims has a range that runs backwards, in [{sizes}].")
    return product(*(range(size[0], size[-1] + 1)[: MAX_GEARS + 1] for size in ends))


def _fits(shape: Shape, marked: Shape, gears: Sequence[Shape] | None) -> bool:
    """Whether `shape` matches the file's input_shape and, if the file has gears, one of them."""
    if len(shape) != len(marked) or any(
        b not in (a, OPEN) for a, b in zip(shape, marked, strict=True)
    ):
        return False
    sizes = open_sizes(marked, shape)
    return not gears or set(sizes) <= {OPEN} or any(set(sizes) <= set(gear) for gear in gears)


def _same_gears(
    manifest_gears: Sequence[Shape], file_gears: Sequence[Shape], shapes: Shapes
) -> bool:
    """A manifest may also spell out axes that do not vary, as in [1,64] for [64]."""
    marked = next(shape for shape in shapes.values() if OPEN in shape)
    whole = [
        tuple(next(sizes) if n == OPEN else n for n in marked) for sizes in map(iter, file_gears)
    ]
    return set(manifest_gears) in (
        set(file_gears),
        {shape[-len(manifest_gears[0]) :] for shape in whole},
    )
