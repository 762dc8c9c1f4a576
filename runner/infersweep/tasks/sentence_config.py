"""Reads what Sentence Transformers saves beside a model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersweep.errors import InputError
from infersweep.model.source import Source

_POOLS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Maps each pooling mode's new name to its old one, in the order that old configs concatenate."""


@dataclass(frozen=True)
class SentenceConfig:
    prompt: str = ""
    lowercase: bool = False
    max_seq_length: int | None = None
    truncate_dim: int | None = None
    activation: str = ""
    """The name of the class that a CrossEncoder's score goes through."""


@dataclass(frozen=True)
class Modules:
    """How token states become an embedding. The defaults are those of Sentence Transformers."""

    pools: tuple[str, ...] = ("mean_tokens",)
    include_prompt: bool = True
    normalise: bool = False
    problem: str = ""
    """Why infersweep cannot reproduce the embedding. Empty if it can."""


def settings_in(file: Path) -> dict[str, Any]:
    """Reads a JSON object. Empty if the file does not exist."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file} ({error}). Save the model again.") from None


def _config_folder(source: Source) -> Path | None:
    return source.path if source.kind == "checkpoint" else source.described_in


def sentence_config(source: Source) -> SentenceConfig:
    if not (folder := _config_folder(source)):
        return SentenceConfig()
    model = settings_in(folder / "config_sentence_transformers.json")
    is_cross_encoder = model.get("model_type") == "CrossEncoder" or "activation_fn" in model
    encoder = settings_in(min(folder.glob("sentence_*_config.json"), default=folder / "none"))
    if source.task != ("text-classification" if is_cross_encoder else "feature-extraction"):
        model = encoder = {}  # these settings were saved for another task
    activation = (  # its location depends on the Sentence Transformers version
        model.get("activation_fn")
        or (source.config.get("sentence_transformers") or {}).get("activation_fn")
        or source.config.get("sbert_ce_default_activation_function")
    )
    return SentenceConfig(
        (model.get("prompts") or {}).get(model.get("default_prompt_name")) or "",
        bool(encoder.get("do_lower_case")),
        encoder.get("max_seq_length"),
        model.get("truncate_dim"),
        (activation or "").rpartition(".")[2],
    )


def modules_of(source: Source) -> Modules:
    if not ((folder := _config_folder(source)) and (folder / "modules.json").exists()):
        return Modules()
    try:
        listed = json.loads((folder / "modules.json").read_bytes())
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        if others := sorted(paths.keys() - {"Transformer", "Pooling", "Normalize"}):
            problem = (
                f"Its embedding needs a {others[0]} module, which is not run. Export the whole "
                "model to ONNX, with a sentence_embedding output, and give that file."
            )
            return Modules(normalise="Normalize" in paths, problem=problem)
        pooling = {}
        if "Pooling" in paths:
            pooling = json.loads((folder / paths["Pooling"] / "config.json").read_bytes())
        return Modules(_pools(pooling), pooling.get("include_prompt", True), "Normalize" in paths)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return Modules(problem=f"Cannot read how {folder} pools its embedding: {error}.")


def _pools(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [new for new, old in _POOLS.items() if config.get(f"pooling_mode_{old}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return tuple(_POOLS[mode] for mode in ([modes] if isinstance(modes, str) else modes))
