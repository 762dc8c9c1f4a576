"""Finds the model that a manifest names: on the Hub, in a folder, or in an ONNX file."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from infersweep.base.digests import digest, digest_files
from infersweep.base.onnx_header import OnnxHeader
from infersweep.errors import InputError, suggest
from infersweep.manifest import Model
from infersweep.model import hub
from infersweep.model.hub import PICKLED_WEIGHTS, SAFE_WEIGHTS
from infersweep.model.task_kinds import TASK_KINDS, TENSORS

_DESCRIPTIONS = (
    *("config.json", "preprocessor_config.json", "tokenizer*.json", "special_tokens_map.json"),
    *("added_tokens.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.codes"),
)
"""Listed by name, so that other files in a user's folder never end up in a result or export."""
_INDEX, _CODE = "*.index.json", "*.py"
_SENTENCE_TRANSFORMERS = (
    *("modules.json", "*/config.json"),
    *("config_sentence_transformers.json", "sentence_*_config.json"),
)
"""Exports get only their settings: Optimum would take the files for another library's model."""
_DOWNLOADED = (*_DESCRIPTIONS, _INDEX, _CODE, *_SENTENCE_TRANSFORMERS)

_TASK_BY_HEAD = {kind.head: name for name, kind in TASK_KINDS.items() if kind.head}
_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_AUDIO_KEYS = {"num_mel_bins", "conv_dim", "input_feat_per_channel", "sampling_rate"}
_USUAL_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "pixel_values"}
_TASKS = [name for name in TASK_KINDS if name != TENSORS]
_OTHER_NAMES = {alias: name for name, kind in TASK_KINDS.items() for alias in kind.aliases}


@dataclass(frozen=True)
class Source:
    kind: Literal["checkpoint", "onnx"]
    path: Path
    files: tuple[Path, ...]
    task: str
    trusted: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's config.json. For an ONNX file, that of the checkpoint it came from."""
    described_in: Path | None = None
    """The folder of its tokenizer or image processor."""
    commit: str | None = None
    header: OnnxHeader | None = None

    @cached_property
    def content(self) -> str:
        """The Hub's commit, or a hash of the files."""
        self.require_unchanged()
        return self.commit or digest_files(self.files)

    @property
    def auto_class(self) -> str:
        """The Transformers class that loads the checkpoint for its task."""
        return f"AutoModel{TASK_KINDS[self.task].head}"

    def require_unchanged(self) -> None:
        """Refuses files that changed: new builds would be cached under the old content's hash."""
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.files)]
        if vars(self).setdefault("_first_stats", stats) != stats:
            raise InputError(f"{self.path} changed during the sweep. Run it again, or on a copy.")

    @cached_property
    def digest(self) -> str:
        return digest([self.content, self.task, self.trusted, self.config])


def model_name(model: Model) -> str:
    path = Path(model.source or "").expanduser().absolute()
    name = path.stem if path.suffix.lower() == ".onnx" else path.name
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent  # Optimum's layout
    return model.name or (folder.name if name == "model" else name)


def descriptions(folder: Path | None, with_code: bool = False) -> list[Path]:
    """The configuration, the tokenizer or image processor, and a trusted model's own code."""
    files = {file for pattern in _DESCRIPTIONS if folder for file in folder.glob(pattern)}
    return sorted(files) + (_custom_code(folder) if folder and with_code else [])


def _custom_code(folder: Path) -> list[Path]:
    """The model's Python files, if a config has auto_map. Otherwise they are unrelated scripts."""
    is_used = any(b'"auto_map"' in file.read_bytes() for file in folder.glob("*config.json"))
    return sorted(folder.glob(_CODE)) if is_used else []


def resolve_source(model: Model, *, with_weights: bool = True) -> Source:
    if not model.source:
        raise InputError(
            "Name a model: model.source=HUB_ID, FOLDER or FILE.onnx, a preset such as "
            "model=distilbert_sst2, or experiment=demo."
        )
    if model.source.startswith(hub.FILE):
        owner, name, file = (*model.source.removeprefix(hub.FILE).split("/", 2), "", "")[:3]
        snapshot = hub.download_onnx(f"{owner}/{name}", model.revision, file, _DOWNLOADED)
        return _onnx(snapshot / file, model)
    if not _is_local(model.source):
        wanted = (SAFE_WEIGHTS, *_DOWNLOADED) if with_weights else _DOWNLOADED
        snapshot = hub.download("model.source", model.source, model.revision, wanted)
        if with_weights and model.trust and not any(snapshot.glob(SAFE_WEIGHTS)):
            hub.download("model.source", model.source, snapshot.name, [PICKLED_WEIGHTS])
        if not any(snapshot.glob(SAFE_WEIGHTS)):
            hub.refuse_onnx_only(model.source, snapshot.name)
        return _checkpoint(snapshot, model, snapshot.name, with_weights)
    path = Path(model.source).expanduser().absolute()
    if not path.exists():
        raise InputError(f"model.source: there is no file or folder {path}.")
    if model.revision:
        raise InputError(f"model.revision is for Hub models, and {path} is local. Leave it out.")
    return _checkpoint(path, model, None, with_weights) if path.is_dir() else _onnx(path, model)


def _is_local(name: str) -> bool:
    return Path(name).exists() or name.endswith(".onnx") or name.startswith(tuple("./~"))


def _tokenizer_folder(model: Model) -> Path | None:
    if not model.tokenizer:
        return None
    if not _is_local(model.tokenizer):
        return hub.download("model.tokenizer", model.tokenizer, None, _DOWNLOADED)
    if not (path := Path(model.tokenizer).expanduser().absolute()).is_dir():
        raise InputError(f"model.tokenizer: {path} is not a folder from save_pretrained().")
    return path


def _onnx(path: Path, model: Model) -> Source:
    from infersweep.onnx_file import read_onnx  # importing onnx is slow

    header, folder = read_onnx(path), _tokenizer_folder(model)
    if not folder and {"input_ids", "pixel_values"} & header.inputs.keys():  # Optimum's layouts
        homes = (path.parent, path.parent.parent) if path.parent.name == "onnx" else [path.parent]
        folder = next((home for home in homes if (home / "config.json").exists()), None)
    config = _read_config(folder) if folder and (folder / "config.json").exists() else {}
    has_other_inputs = folder and not model.tokenizer and header.inputs.keys() - _USUAL_INPUTS
    task = _named_task(model) or (not has_other_inputs and inferred_task(config)) or TENSORS
    files = (path, *header.side_files)
    return Source("onnx", path, files, task, model.trust, config, folder, header=header)


def _checkpoint(folder: Path, model: Model, commit: str | None, with_weights: bool) -> Source:
    weights = sorted(folder.glob(SAFE_WEIGHTS))
    if not weights and (model.trust or not with_weights):
        weights = sorted(folder.glob(PICKLED_WEIGHTS))
    if not weights and (file := next(folder.glob("*.onnx"), None)):
        raise InputError(f"{model.source} holds no checkpoint; name the file: model.source={file}")
    config = _read_config(folder)
    if "pretrained_cfg" in config:
        raise InputError(
            f"{model.source} is a timm checkpoint. Export it to ONNX, and give that file with "
            "model.task=image-classification and model.image."
        )
    _refuse_other_tasks(folder, model, config)
    if with_weights and not weights:
        is_pickled = any(folder.glob(PICKLED_WEIGHTS)) or (
            commit and not model.trust and hub.has_pickled_weights(model.source or "", commit)
        )
        if is_pickled:
            raise InputError(
                f"{model.source} has no model.safetensors. Its pytorch_model.bin is a pickle, "
                "which can run code: if you trust it, add model.trust=true."
            )
        if commit:
            raise InputError(
                f"The weights of {model.source} are not downloaded, and the Hugging Face Hub gave "
                "no model.safetensors. Check the network, and that HF_HUB_OFFLINE is not set."
            )
        raise InputError(f"{model.source} has no model.safetensors.")
    if with_weights and "auto_map" in config and not model.trust:
        raise InputError(
            f"{model.source} comes with code of its own. If you have read it and trust it, add "
            "model.trust=true."
        )
    task = _named_task(model) or inferred_task(config)
    if not (task or with_weights) and "vocab_size" in config:  # any text model has an encoder
        task = "feature-extraction"
    is_for_images = "image_size" in config or "num_channels" in config
    if is_for_images and "vocab_size" not in config and task != "image-classification":
        raise InputError(
            f"{model.source} is an image model with no classifier. Export it to ONNX, and give "
            "that file; it can be scored on .npz files of its inputs."
        )
    if not task or task == TENSORS:
        raise InputError(
            f"Cannot tell the task of {model.source}, which is {_architecture(config)}. Set "
            f"model.task to one of {', '.join(_TASKS)}, or export it and give the .onnx file."
        )
    code = _custom_code(folder) if model.trust else []
    files = (*weights, *sorted(folder.glob(_INDEX)), folder / "config.json", *code)
    described_in = _tokenizer_folder(model) or folder
    return Source("checkpoint", folder, files, task, model.trust, config, described_in, commit)


def _refuse_other_tasks(folder: Path, model: Model, config: dict[str, Any]) -> None:
    """Refuses audio and generative models, of which only the headless encoder would be measured."""
    architecture = _architecture(config)
    if _AUDIO_KEYS & config.keys():
        task, advice = "speech or audio", ""
    elif _named_task(model) in _TASK_BY_HEAD.values() or architecture.endswith((*_TASK_BY_HEAD,)):
        return
    elif config.get("is_encoder_decoder") and "vocab_size" in config:
        task, advice = "text-to-text generation", ""
    elif architecture.endswith(_GENERATING_HEADS) and not (folder / "modules.json").exists():
        task, advice = "text generation", " To embed texts with it, save it from AutoModel."
    else:
        return
    raise InputError(
        f"{model.source} is a model for {task} ({architecture}), which infersweep does not run. "
        f"An ONNX file of it can be swept on plain tensors.{advice}"
    )


def _architecture(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or ["of no stated architecture"])[0])


def _read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{folder} has no readable config.json ({error}). Save the model with "
            "save_pretrained(), or name an .onnx file."
        ) from None


def _named_task(model: Model) -> str | None:
    task = (model.task or "").replace("_", "-")
    if task and (task := _OTHER_NAMES.get(task, task)) not in TASK_KINDS:
        raise InputError(f"There is no task named {task}. {suggest(task, _TASKS)}")
    return task


def inferred_task(config: dict[str, Any]) -> str | None:
    architecture = _architecture(config)
    if architecture.endswith("Model") and "Head" not in architecture and "vocab_size" in config:
        return "feature-extraction"
    return next((task for head, task in _TASK_BY_HEAD.items() if architecture.endswith(head)), None)
