"""Names jobs: the variant, then whatever else tells one from the others in its sweep."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from infersweep.digests import digest
from infersweep.manifest import PLACES, Manifest, Quantization, flatten, keys_of
from infersweep.source import model_name

_VARIANT = ("backend.name", "optimization", "quantization.name", "precision")
_BY_VALUE = ("model", "input_shape", "dataset.path")


def job_names(manifests: Sequence[Manifest], searched_keys: Collection[str] = ()) -> list[str]:
    """A search sees a few jobs at a time, so its names go by the keys that it varies."""
    settings = [_settings(manifest) for manifest in manifests]
    variety = Counter(key for key, _ in {pair for values in settings for pair in values.items()})
    if searched_keys:
        variety = Counter(dict.fromkeys(searched_keys, 2))
    names: list[str] = []
    uses: Counter[str] = Counter()
    for values in settings:
        parts = [values[key] for key in _VARIANT if values[key] not in ("none", "fp32")]
        for key, value in values.items():
            is_option = key.startswith(("backend.", "tuning.trials"))
            if value and key not in (*_VARIANT, "baseline") and (variety[key] > 1 or is_option):
                label = "" if key in _BY_VALUE else key.rpartition(".")[2] + "_"
                parts.append(label + _short(key, value))
        name = "-".join("_".join(re.findall(r"[\w.-]+", part)).replace("__", "_") for part in parts)
        name = name.encode()[:200].decode(errors="ignore")
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}~{uses[name]}")
    return names


def _short(key: str, value: str) -> str:
    if key == "quantization.keep_float":
        return digest(value)[:6]
    return Path(value.partition("/bin/python")[0] if key == "backend.python" else value).name


def options_of(manifest: Manifest) -> dict[str, str]:
    settings = _settings(manifest).items()
    groups = ("backend.", "quantization.", "tuning.tuner")
    return {
        key: value
        for key, value in settings
        if value and key.startswith(groups) and key not in _VARIANT
    }


def _settings(manifest: Manifest) -> dict[str, str]:
    unsaid: Any = {*PLACES, "model"}
    unsaid |= set() if manifest.tuning.wanted else {"tuning"}
    unsaid |= set() if manifest.quantization.calibrated else {"calibration"}
    values = flatten(manifest.model_dump(mode="json", exclude=unsaid))
    is_quantized = manifest.quantization.name != "none"
    unset = dict.fromkeys(keys_of(Quantization, "quantization.") if is_quantized else (), "")
    return (
        unset | {key: str(value) for key, value in values} | {"model": model_name(manifest.model)}
    )
