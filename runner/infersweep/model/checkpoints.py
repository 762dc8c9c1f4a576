"""Checks a folder from Transformers' save_pretrained(), or from timm."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from infersweep.errors import InputError
from infersweep.manifest import Model
from infersweep.model import hub
from infersweep.model.hub import PICKLED_WEIGHTS, SAFE_WEIGHTS
from infersweep.model.source import INDEX, Source, custom_code, settings_in
from infersweep.model.task_kinds import (
    TASK_KINDS,
    TASKS,
    TENSORS,
    architecture_of,
    inferred_task,
    named_task,
    takes_images,
)

_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_AUDIO_KEYS = {"num_mel_bins", "conv_dim", "input_feat_per_channel", "sampling_rate"}
_IMAGENET_CLASSES = 1000


def checkpoint(folder: Path, model: Model, commit: str | None, with_weights: bool) -> Source:
    weights = sorted(folder.glob(SAFE_WEIGHTS))
    if not weights and (model.trust or not with_weights):
        weights = sorted(folder.glob(PICKLED_WEIGHTS))
    if not weights and (file := min([*folder.glob("*.onnx"), *folder.glob("*.pt2")], default=None)):
        raise InputError(f"{model.source} holds no checkpoint; name the file: model.source={file}")
    if not (config := settings_in(folder / "config.json")):
        raise InputError(
            f"{folder} has no readable config.json. Save the model with save_pretrained(), or name "
            "an .onnx or a .pt2 file."
        )
    if "pretrained_cfg" in config:
        config = _from_timm(config) | config
    _refuse_other_tasks(folder, model, config)
    if with_weights and not weights:
        raise _without_weights(folder, model, commit)
    if with_weights and "auto_map" in config and not model.trust:
        raise InputError(
            f"{model.source} comes with code of its own. If you have read it and trust it, add "
            "model.trust=true."
        )
    code = custom_code(folder) if model.trust else []
    files = (*weights, *sorted(folder.glob(INDEX)), folder / "config.json", *code)
    task = _task(model, folder, config, with_weights)
    return Source("checkpoint", folder, files, task, model.trust, config, folder, commit)


def _task(model: Model, folder: Path, config: dict[str, Any], with_weights: bool) -> str:
    task = named_task(model.task) or inferred_task(config)
    # Sentence Transformers' models often keep the architecture that they were pretrained as.
    wants_encoder = not with_weights or (folder / "modules.json").exists()
    if not task and wants_encoder and "vocab_size" in config:
        task = "feature-extraction"
    if task == "feature-extraction" and takes_images(config) and "text_config" not in config:
        task = "image-feature-extraction"
    if not task or task == TENSORS:
        raise InputError(
            f"Cannot tell the task of {model.source}, which is {architecture_of(config)}. Set "
            f"model.task to one of {', '.join(TASKS)}, or export it and give the .onnx file."
        )
    if "text_config" in config and takes_images(config) and not TASK_KINDS[task].for_images:
        raise InputError(
            f"{model.source} has a tower for images and one for texts, and infersweep runs only "
            "the first. Leave out model.task."
        )
    return task


def _without_weights(folder: Path, model: Model, commit: str | None) -> InputError:
    if any(folder.glob(PICKLED_WEIGHTS)) or (
        commit and not model.trust and hub.has_pickled_weights(model.source or "", commit)
    ):
        return InputError(
            f"{model.source} has no model.safetensors. Its pytorch_model.bin is a pickle, which "
            "can run code: if you trust it, add model.trust=true."
        )
    if commit:
        return InputError(
            f"The weights of {model.source} are not downloaded, and the Hugging Face Hub gave no "
            "model.safetensors. Check the network, and that HF_HUB_OFFLINE is not set."
        )
    return InputError(f"{model.source} has no model.safetensors.")


def _refuse_other_tasks(folder: Path, model: Model, config: dict[str, Any]) -> None:
    """Refuses audio and generative models, of which only the headless encoder would be measured."""
    architecture, named = architecture_of(config), named_task(model.task)
    heads = tuple(kind.head for kind in TASK_KINDS.values() if kind.head)
    if _AUDIO_KEYS & config.keys():
        task, advice = "speech or audio", ""
    elif (named and TASK_KINDS[named].head) or architecture.endswith((*heads, "EncoderModel")):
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


def _from_timm(config: dict[str, Any]) -> dict[str, Any]:
    """What a timm config says, under the keys that Transformers uses."""
    settings = config["pretrained_cfg"]
    named = len(config.get("id2label") or config.get("label_names") or ())
    count = config.get("num_classes", named or settings.get("num_classes", 0))
    names = config.get("label_names") or (count == _IMAGENET_CLASSES and _imagenet_names())
    channels, *size = settings.get("input_size", (3, 224, 224))
    return {
        "architectures": ["TimmWrapperForImageClassification" if count else "TimmWrapperModel"],
        "id2label": dict(enumerate(names or (f"LABEL_{n}" for n in range(count)))),
        "num_channels": channels,
        "image_size": size,
    }


def _imagenet_names() -> list[str]:
    """The names that timm gives to any 1,000 classes, read without the cost of importing it."""
    if not (spec := find_spec("timm")):
        return []
    folder = Path(spec.origin or "").parent / "data/_info"
    lines = (folder / "imagenet_synset_to_lemma.txt").read_text(encoding="utf-8").splitlines()
    lemmas = dict(line.split("\t") for line in lines)
    return [lemmas[synset] for synset in (folder / "imagenet_synsets.txt").read_text().split()]
