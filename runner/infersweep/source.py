"""Finds the model that a manifest names: on the Hub, in a folder, or in an ONNX file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from infersweep.digests import digest, digest_files
from infersweep.errors import InputError, suggest
from infersweep.manifest import Model
from infersweep.shapes import TensorSpec

SAFE_WEIGHTS, PICKLED_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"
DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.codes", "*.py")
"""The configuration, the tokenizer or image processor, and a model's own code."""

_TASK_BY_HEAD = {
    "ForSequenceClassification": "text-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
}


@dataclass(frozen=True)
class Source:
    kind: Literal["checkpoint", "onnx"]
    path: Path
    files: tuple[Path, ...]
    content: str
    """The Hub's commit, or a hash of the files."""
    task: str
    trusted: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """A checkpoint's config.json."""
    inputs: dict[str, TensorSpec] = field(default_factory=dict)
    """An ONNX file's inputs."""

    @property
    def digest(self) -> str:
        return digest([self.content, self.task, self.trusted])


def model_name(model: Model) -> str:
    path = Path(model.source or "").expanduser().absolute()
    name = path.stem if path.suffix.lower() == ".onnx" else path.name
    return model.name or (path.parent.name if name == "model" else name)


def resolve_source(model: Model) -> Source:
    if not model.source:
        raise InputError(
            "Name a model: model.source=HUB_ID, FOLDER or FILE.onnx, a preset such as "
            "model=distilbert_sst2, or experiment=demo."
        )
    path = Path(model.source).expanduser().absolute()
    is_local = path.exists() or path.suffix == ".onnx" or model.source.startswith(tuple("./~"))
    if not is_local:
        snapshot = _download(model.source, model)
        return _checkpoint(snapshot, model, commit=snapshot.name)
    if not path.exists():
        raise InputError(f"model.source: there is no file or folder {path}.")
    if model.revision:
        raise InputError(f"model.revision is for Hub models, and {path} is local. Leave it out.")
    return _checkpoint(path, model) if path.is_dir() else _onnx_file(path, model)


def _onnx_file(path: Path, model: Model) -> Source:
    from infersweep.onnx_file import read_onnx  # importing onnx takes half a second

    if model.task:
        raise InputError("model.task is for checkpoints; an ONNX file runs on plain tensors.")
    header = read_onnx(path)
    files = (path, *header.side_files)
    return Source("onnx", path, files, digest_files(files), "tensors", inputs=header.inputs)


def _checkpoint(folder: Path, model: Model, commit: str | None = None) -> Source:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        advice = next((f"name the file: model.source={f}" for f in folder.glob("*.onnx")), None)
        raise InputError(
            f"{model.source} has no readable config.json ({error}). Save the model with "
            f"save_pretrained(), or {advice or 'name an .onnx file'}."
        ) from None
    weights = sorted(folder.glob(SAFE_WEIGHTS))
    if not weights and model.trust:
        weights = sorted(folder.glob(PICKLED_WEIGHTS))
    if not weights:
        raise InputError(
            f"{model.source} has no model.safetensors. Weights in pytorch_model.bin are a pickle, "
            "which can run code: if you trust their source, add model.trust=true."
        )
    files = (*weights, *sorted(file for pattern in DESCRIPTIONS for file in folder.glob(pattern)))
    content = commit or digest_files(files)
    return Source("checkpoint", folder, files, content, _task(model, config), model.trust, config)


def _task(model: Model, config: dict[str, Any]) -> str:
    tasks = [*_TASK_BY_HEAD.values(), "feature-extraction"]
    if model.task:
        if (task := model.task.replace("_", "-")) not in tasks:
            raise InputError(f"There is no task named {task}. {suggest(task, tasks)}")
        return task
    architecture = (config.get("architectures") or ["of no stated architecture"])[0]
    if architecture.endswith("Model") and "Head" not in architecture and "vocab_size" in config:
        return "feature-extraction"
    for head, task in _TASK_BY_HEAD.items():
        if architecture.endswith(head):
            return task
    raise InputError(
        f"Cannot tell the task of {model.source}, which is {architecture}. Set model.task to one "
        f"of {', '.join(tasks)}, or export it and give the .onnx file."
    )


def _download(name: str, model: Model) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def fetch(weights: str) -> Path:
        wanted = [weights, *DESCRIPTIONS]
        return Path(
            snapshot_download(
                name, revision=model.revision, allow_patterns=wanted, ignore_patterns="*/*"
            )
        )

    disable_progress_bars()
    try:
        folder = fetch(SAFE_WEIGHTS)
        has_weights = any(folder.glob(SAFE_WEIGHTS))
        return fetch(PICKLED_WEIGHTS) if model.trust and not has_weights else folder
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.source: {name} is not a local path, and the Hugging Face Hub did not give it "
            f"({type(error).__name__}). Check the name and the network; a private model needs "
            "HF_TOKEN."
        ) from None
