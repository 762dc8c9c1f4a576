"""Checks each override before Hydra sees it, for the ways Hydra would silently misread it."""

import json
import re
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, IntervalSweep, RangeSweep
from hydra.errors import HydraException
from omegaconf import OmegaConf

from infersweep.errors import InputError, without_secrets

_LABEL = r"""\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^\s:,{}"'][^:,{}]*?)\s*"""
_LABEL_PAIR = re.compile(f"{_LABEL}:{_LABEL}(?:,|$)")
_PLAIN = re.compile(r"(?!(true|false|null|nan|inf)$)[a-z][\w-]*|\d+", re.ASCII | re.I)

OmegaConf.register_new_resolver(
    "hex_json", lambda text: json.loads(bytes.fromhex(text[1:])), replace=True
)


def checked(override: str) -> tuple[str, int]:
    """The override as Hydra needs it, and how many values it sweeps: 0 for an interval."""
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise InputError(f"{override!r} is not key=value. `infersweep --help` shows examples.")
    if key.lstrip("+") == "dataset.labels" and (labels := _awkward_labels(value)):
        return f"{key}=${{hex_json:x{json.dumps(labels).encode().hex()}}}", 1
    try:
        parsed: Any = OverridesParser.create().parse_override(override).value()
    except HydraException:
        if value.endswith(","):
            raise InputError(f"{key} ends in a comma. Leave out the space after it.") from None
        # Hydra wants quotes around brackets, semicolons and letters outside ASCII.
        if not re.search(r"[,'\"]|^[\[{]", value):
            return f"{key}='{value}'", 1
        raise InputError(
            f"Cannot read {key}. A value with commas or brackets needs quotes that reach "
            f"Hydra: \"{key}='{without_secrets(value)}'\""
        ) from None
    if isinstance(parsed, RangeSweep):
        return override, int(((parsed.stop or 0) - (parsed.start or 0)) / (parsed.step or 1))
    if isinstance(parsed, ChoiceSweep):
        _refuse_a_split_value(key.lstrip("+"), value, parsed.list)
        return override, len(parsed.list)
    return override, 0 if isinstance(parsed, IntervalSweep) else 1


def _awkward_labels(value: str) -> dict[str, str] | None:
    """Parses a label map that Hydra would misread: TRUE or null as a label, or a quoted key."""
    body = re.fullmatch(r"\{(.*)\}", value.strip())
    if not body or "${" in value or _LABEL_PAIR.sub("", body[1]).strip():
        return None
    pairs = _LABEL_PAIR.findall(body[1])
    if all(_PLAIN.fullmatch(text) for pair in pairs for text in pair):
        return None
    return {_unquoted(old): _unquoted(new) for old, new in pairs}


def _unquoted(text: str) -> str:
    if text[0] == '"':
        with suppress(ValueError):
            return str(json.loads(text))
    return text[1:-1] if text[0] in "'\"" else text


def _refuse_a_split_value(key: str, text: str, values: list[Any]) -> None:
    meant = ""
    if key == "input_shape" and any(isinstance(value, int) for value in values[1:]):
        meant = f"input_shape={text.replace(' ', '').replace(',', 'x')}"
    elif key == "dynamic_dims":
        gears = [value if isinstance(value, list) else [value] for value in values]
        if len(set(map(len, gears))) == 1 and all(isinstance(g[0], int) for g in gears if g):
            joined = [gear[0] if len(gear) == 1 else gear for gear in gears]
            meant = f"'dynamic_dims={str(joined).replace(' ', '')}'"
    if meant:
        raise InputError(
            f"Hydra would split {key}={text} at its commas, into {len(values)} jobs. Write {meant}"
        )
