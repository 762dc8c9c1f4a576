"""Names jobs: the variant, then whatever else tells one from the others in its sweep."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from pathlib import Path

from infersweep.base.digests import digest
from infersweep.base.files import expanded
from infersweep.manifest import PLACES, Manifest, Model, Quantization, flatten, keys_of
from infersweep.model.source import model_name

_VARIANT = ("backend.name", "exporter", "optimization", "quantization.name", "precision")
_USUAL = ("none", "fp32", "torch")
_MODEL_KEYS = ("model.source", "model.name")
_BY_VALUE = ("model", "input_shape", "dataset.path")
_LONGEST = 200  # bytes

Searched = Mapping[str, Sequence[str]]
"""The keys that a sweeper such as Optuna's varies, each with the choices that it lists."""


def job_names(manifests: Sequence[Manifest], searched: Searched) -> list[str]:
    """A search sees a few jobs at a time, so its names go by the keys that it varies."""
    settings = [_settings(manifest) for manifest in manifests]
    values_of: dict[str, set[str]] = defaultdict(set)
    for key, value in (pair for values in settings for pair in values.items()):
        values_of[key].add(value)
    varied = {key for key, values in values_of.items() if len(values) > 1}
    if searched:
        varied = {"model" if key in _MODEL_KEYS else key for key in searched}
    short = {key: short_names(key, values, searched) for key, values in values_of.items()}
    names = []
    for values in settings:
        parts = [values[key] for key in _VARIANT if values[key] not in _USUAL or key == _VARIANT[0]]
        for key, value in values.items():
            is_option = key.startswith(("backend.", "tuning.trials"))
            if value and key not in (*_VARIANT, "baseline") and (key in varied or is_option):
                label = "" if key in _BY_VALUE else key.rpartition(".")[2] + "_"
                parts.append(label + short[key][value])
        words = ("_".join(re.findall(r"[\w.-]+", part)).replace("__", "_") for part in parts)
        names.append("-".join(words))
    uses = Counter(names)
    for place, (name, manifest) in enumerate(zip(names, manifests, strict=True)):
        if uses[name] > 1 or len(name.encode()) > _LONGEST:
            start = name.encode()[:_LONGEST].decode(errors="ignore")
            names[place] = f"{start}~{manifest.settings_digest[:6]}"
    return names


def with_distinct_models(manifests: Sequence[Manifest], searched: Searched) -> list[Manifest]:
    """Names a/net.onnx and b/net.onnx `a/net` and `b/net`."""
    sources = {m.model.source or "" for m in manifests if not m.model.name}
    sources.update(searched.get("model.source", ()))
    usual = {source: model_name(Model(source=source)) for source in sources}
    names = {source: name for source, name in _told_apart(usual).items() if name != usual[source]}
    return [
        m.replace(model=m.model.replace(name=m.model.name or names.get(m.model.source or "")))
        for m in manifests
    ]


def short_names(key: str, values: Iterable[str], searched: Searched) -> dict[str, str]:
    """Shortens each value of a key for job names. A path keeps just enough to be unique."""

    def short(value: str) -> str:
        if key == "quantization.keep_float":
            return digest(value)[:6]
        if key == "backend.python":
            return Path(value.partition("/bin/python")[0]).name
        return value if key == "model" else Path(value).name

    return _told_apart({value: short(value) for value in {*values, *searched.get(key, ())}})


def _told_apart(names: Mapping[str, str]) -> dict[str, str]:
    """Where paths end in the same name, this prefixes the folders in which they differ."""
    paths = {value: expanded(Path(value)).absolute().parts for value in names}
    namesakes: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for value, name in names.items():
        namesakes[name].add(paths[value])
    distinct = dict(names)
    for value, name in names.items():
        if len(group := list(namesakes[name])) > 1:
            start, end = (len(commonprefix([p[::way] for p in group])) for way in (1, -1))  # noqa: RUF071
            distinct[value] = "/".join([*paths[value][start : len(paths[value]) - end], name])
    return distinct


def options_of(manifest: Manifest) -> dict[str, str]:
    settings = _settings(manifest).items()
    groups = ("backend.", "quantization.", "tuning.tuner")
    return {
        key: value
        for key, value in settings
        if value and key.startswith(groups) and key not in _VARIANT
    }


def _settings(manifest: Manifest) -> dict[str, str]:
    unsaid = PLACES if manifest.tuning.wanted else PLACES | {"tuning"}
    values = flatten(manifest.model_dump(mode="json", exclude=unsaid))
    is_quantized = manifest.quantization.name != "none"
    unset = dict.fromkeys(keys_of(Quantization, "quantization.") if is_quantized else (), "")
    named = {key: str(value) for key, value in values if key not in _MODEL_KEYS}
    return unset | named | {"model": model_name(manifest.model)}
