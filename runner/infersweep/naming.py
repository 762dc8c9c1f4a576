"""Names jobs: the variant, then whatever else tells one from the others in its sweep."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infersweep.manifest import PLACES, Manifest, flatten
from infersweep.source import model_name

_VARIANT = ("backend.name", "optimization", "quantization.name", "precision")
_BY_VALUE = ("model", "input_shape", "dataset.path")


def job_names(manifests: Sequence[Manifest]) -> list[str]:
    settings = [_settings(manifest) for manifest in manifests]
    variety = Counter(key for key, _ in {pair for values in settings for pair in values.items()})
    names: list[str] = []
    uses: Counter[str] = Counter()
    for values in settings:
        parts = [values[key] for key in _VARIANT if values[key] not in ("none", "fp32")]
        for key, value in values.items():
            is_option = key.startswith(("backend.", "quantization.", "tuning.trials"))
            if key not in (*_VARIANT, "baseline") and (variety[key] > 1 or is_option):
                label = "" if key in _BY_VALUE else key.rpartition(".")[2] + "_"
                parts.append(label + Path(value).name)
        name = re.sub(r"[^\w.-]+", "_", "-".join(parts)).encode()[:200].decode(errors="ignore")
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}~{uses[name]}")
    return names


def _settings(manifest: Manifest) -> dict[str, str]:
    unsaid: Any = {*PLACES, "model"}
    unsaid |= set() if manifest.tuning.wanted else {"tuning"}
    unsaid |= set() if manifest.quantization.calibrated else {"calibration"}
    values = flatten(manifest.model_dump(mode="json", exclude=unsaid))
    return {key: str(value) for key, value in values} | {"model": model_name(manifest.model)}
