"""Reads what Sentence Transformers saves beside a model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infersweep.model.source import Source, settings_in

_POOLS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Maps each pooling mode's new name to its old one, in the order that old configs concatenate."""
_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid", "GELU", "SiLU")
_EMBEDDING = (None, "sentence_embedding")


@dataclass(frozen=True)
class SentenceConfig:
    prompt: str = ""
    lowercase: bool = False
    max_seq_length: int | None = None
    truncate_dim: int | None = None
    activation: str = ""
    """The name of the class that a CrossEncoder's score goes through."""
    query_prompt: str = ""
    document_prompt: str = ""
    similarity: str = "cosine"


@dataclass(frozen=True)
class Modules:
    """How token states become an embedding. The defaults are those of Sentence Transformers."""

    pools: tuple[str, ...] = ("mean_tokens",)
    include_prompt: bool = True
    normalise: bool = False
    dense: tuple[dict[str, Any], ...] = ()
    """The layers between the pooling and the last normalisation, as the pipeline takes them."""
    problem: str = ""
    """Why infersweep cannot reproduce the embedding. Empty if it can."""


def config_folder(source: Source) -> Path | None:
    if source.header:
        return source.described_in
    has_own = any((source.path / name).exists() for name in (_MODULES, _SETTINGS))
    return source.path if has_own else (source.base or source).path


def sentence_config(source: Source) -> SentenceConfig:
    if not (folder := config_folder(source)):
        return SentenceConfig()
    model = settings_in(folder / _SETTINGS)
    is_cross_encoder = model.get("model_type") == "CrossEncoder" or "activation_fn" in model
    encoder = settings_in(min(folder.glob("sentence_*_config.json"), default=folder / "none"))
    if source.task != ("text-classification" if is_cross_encoder else "feature-extraction"):
        model = encoder = {}  # these settings were saved for another task
    activation = (  # its location depends on the Sentence Transformers version
        model.get("activation_fn")
        or (source.config.get("sentence_transformers") or {}).get("activation_fn")
        or source.config.get("sbert_ce_default_activation_function")
    )
    prompts = model.get("prompts") or {}
    default = prompts.get(model.get("default_prompt_name")) or ""
    for_documents = filter(None, map(prompts.get, ("document", "passage", "corpus")))
    return SentenceConfig(
        default,
        bool(encoder.get("do_lower_case")),
        encoder.get("max_seq_length"),
        model.get("truncate_dim"),
        (activation or "").rpartition(".")[2],
        prompts.get("query") or default,
        next(for_documents, default),
        model.get("similarity_fn_name") or "cosine",
    )


def modules_of(source: Source) -> Modules:
    if not ((folder := config_folder(source)) and (folder / _MODULES).exists()):
        return Modules()
    try:
        listed = json.loads((folder / _MODULES).read_bytes())
        parts = [(module["type"].rpartition(".")[2], module["path"]) for module in listed]
        pooling, dense, normalise = {}, [], False
        for kind, path in parts:
            if kind == "Pooling":
                pooling = json.loads((folder / path / "config.json").read_bytes())
            elif kind == "Dense" and pooling:
                dense.append(_dense(folder, path) | {"normalise_first": normalise})
            elif kind not in ("Transformer", "Normalize", "Dropout"):
                raise NotImplementedError(f"a {kind} module")
            normalise = kind == "Normalize" or (normalise and kind != "Dense")
        return Modules(_pools(pooling), pooling.get("include_prompt", True), normalise, (*dense,))
    except NotImplementedError as needed:
        problem = (
            f"Its embedding needs {needed}, which is not run. Export the whole model to ONNX, with "
            "a sentence_embedding output, and give that file."
        )
        return Modules(normalise=parts[-1][0] == "Normalize", problem=problem)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return Modules(problem=f"Cannot read how {folder} pools its embedding: {error}.")


def _dense(folder: Path, path: str) -> dict[str, Any]:
    config = json.loads((folder / path / "config.json").read_bytes())
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    reads, writes = (config.get(f"module_{end}_name") for end in ("input", "output"))
    if activation not in _ACTIVATIONS or reads not in _EMBEDDING or writes not in _EMBEDDING:
        raise NotImplementedError(f"a Dense module of an unusual kind ({path})")
    weights = f"{Path(path).name}/model.safetensors"
    if not (folder / weights).is_file():
        raise ValueError(f"it has no {weights}. Save it again with Sentence Transformers")
    return {"file": weights, "activation": activation, "residual": config.get("use_residual")}


def _pools(config: dict[str, Any]) -> tuple[str, ...]:
    flagged = [new for new, old in _POOLS.items() if config.get(f"pooling_mode_{old}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return tuple(_POOLS[mode] for mode in ([modes] if isinstance(modes, str) else modes))
