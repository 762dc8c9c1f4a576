"""Finds the model that a manifest names: on the Hub, in a folder, or in a file."""

from dataclasses import replace
from pathlib import Path

from infersweep.base.graph_header import GraphHeader
from infersweep.errors import InputError
from infersweep.manifest import Model
from infersweep.model import adapters, hub, programs
from infersweep.model.checkpoints import checkpoint
from infersweep.model.hub import PICKLED_WEIGHTS, SAFE_WEIGHTS
from infersweep.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BESIDE_WEIGHTS,
    Source,
    settings_in,
)
from infersweep.model.task_kinds import TENSORS, inferred_task, named_task

_USUAL_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_USUAL_INPUTS |= {"pixel_values", "pixel_mask"}
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".torchscript", ".jit", ".ts")
_FILES = (".onnx", ".pt2", ".safetensors", *_PICKLES)


def resolve_source(model: Model, *, with_weights: bool = True) -> Source:
    if not model.source:
        raise InputError(
            "Name a model: model.source=HUB_ID, FOLDER, FILE.onnx or FILE.pt2, a preset such as "
            "model=distilbert_sst2, or experiment=demo."
        )
    path, commit = _located(model, with_weights)
    if not path.is_dir():
        return _graph(path, model)
    if (path / ADAPTER_CONFIG).exists() and not any(path.glob(SAFE_WEIGHTS)):
        source = _adapter(path, model, commit, with_weights)
    else:
        source = checkpoint(path, model, commit, with_weights)
    return replace(source, described_in=_tokenizer_folder(model) or source.described_in)


def _located(model: Model, with_weights: bool) -> tuple[Path, str | None]:
    """The model's file or folder, and its commit if that folder is from the Hub."""
    name = model.source or ""
    if name.startswith(hub.FILE):
        owner, name, file = (*name.removeprefix(hub.FILE).split("/", 2), "", "")[:3]
        return hub.download_onnx(
            f"{owner}/{name}", model.revision, file, BESIDE_WEIGHTS
        ) / file, None
    if not _is_local(name):
        wanted = (ADAPTER_WEIGHTS, *BESIDE_WEIGHTS, *[SAFE_WEIGHTS] * with_weights)
        snapshot = hub.download("model.source", name, model.revision, wanted)
        if not any(snapshot.glob("*.safetensors")):
            if with_weights and model.trust:
                pickles = [PICKLED_WEIGHTS, adapters.PICKLED_WEIGHTS]
                hub.download("model.source", name, snapshot.name, pickles)
            hub.refuse_onnx_only(name, snapshot.name)
        return snapshot, snapshot.name
    path = Path(name).expanduser().absolute()
    if not path.exists():
        raise InputError(f"model.source: there is no file or folder {path}.")
    if model.revision:
        raise InputError(f"model.revision is for Hub models, and {path} is local. Leave it out.")
    return path, None


def _is_local(name: str) -> bool:
    is_file = name.endswith((".onnx", ".pt2")) or ("/" not in name and name.endswith(_FILES))
    return Path(name).exists() or is_file or name.startswith(tuple("./~"))


def _tokenizer_folder(model: Model) -> Path | None:
    if not model.tokenizer:
        return None
    if not _is_local(model.tokenizer):
        return hub.download("model.tokenizer", model.tokenizer, None, BESIDE_WEIGHTS)
    if not (path := Path(model.tokenizer).expanduser().absolute()).is_dir():
        raise InputError(f"model.tokenizer: {path} is not a folder from save_pretrained().")
    return path


def _adapter(folder: Path, model: Model, commit: str | None, with_weights: bool) -> Source:
    adapter = adapters.read(folder, model)
    try:
        base_folder, base_commit = _located(adapter.base, with_weights)
        base = checkpoint(base_folder, adapter.base, base_commit, with_weights)
    except InputError as error:
        where = f"the base_model_name_or_path in {folder / ADAPTER_CONFIG}"
        raise InputError(f"Cannot use {adapter.base.source}, {where}. {error}") from None
    return adapter.on(base, commit)


def _graph(path: Path, model: Model) -> Source:
    is_program, folder = programs.is_program(path), _tokenizer_folder(model)
    header = programs.read_header(path, model.trust) if is_program else _onnx_header(path)
    if not folder and {"input_ids", "pixel_values"} & header.inputs.keys():  # Optimum's layouts
        homes = (path.parent, path.parent.parent) if path.parent.name == "onnx" else [path.parent]
        folder = next((home for home in homes if (home / "config.json").exists()), None)
    config = settings_in(folder / "config.json") if folder else {}
    has_other_inputs = folder and not model.tokenizer and header.inputs.keys() - _USUAL_INPUTS
    task = named_task(model.task) or (not has_other_inputs and inferred_task(config)) or TENSORS
    files = (path, *header.side_files)
    source = Source("onnx", path, files, task, model.trust, config, folder, header=header)
    return replace(source, kind="checkpoint") if is_program else source


def _onnx_header(path: Path) -> GraphHeader:
    from infersweep.onnx_file import read_onnx  # importing onnx is slow

    if path.suffix.lower() in _FILES[1:]:
        raise programs.conversion_advice(path)
    return read_onnx(path)
