"""Gathers a checkpoint, and converts its weights to half precision or int8."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from infersweep.backend import Cpu, Source
from infersweep.backend.recipes import storage_only_note
from infersweep.cache import link_files
from infersweep.errors import UnsupportedError
from infersweep.steps import Facts
from infersweep_pytorch.session import INT8_WEIGHTS, LOADING, from_pretrained, load_model

_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


def gather(out: Path, *, source: Source) -> None:
    source.copy_to(out)
    loading = {
        "task": source.task,
        "auto_class": source.auto_class,
        "trusted": source.trusted,
        "dtype": "float32",
        "compiled": False,
    }
    (out / LOADING).write_text(json.dumps(loading))


def add_head(out: Path, *, model: Path, classes: int) -> Facts:
    _copy_metadata(out, model)
    torch.manual_seed(0)
    from_pretrained(model, num_labels=classes)[0].save_pretrained(out)
    return Facts(
        notes=(f"The checkpoint has no classifier, so it got a new one of {classes} classes.",)
    )


def to_half_precision(out: Path, *, model: Path, precision: str, cpu: Cpu | None) -> Facts:
    """`cpu` is None if the model will run on a GPU."""
    _copy_metadata(out, model, dtype=_DTYPES[precision])
    load_model(model).to(getattr(torch, _DTYPES[precision])).save_pretrained(out)
    is_native = not cpu or cpu.computes_in(precision)
    return Facts(notes=() if is_native else (storage_only_note("PyTorch", precision),))


def quantize(out: Path, *, model: Path, per_channel: bool) -> None:
    """Safe on any CPU: PyTorch scales activations to 7 bits, so no product saturates."""
    _copy_metadata(out, model)
    loaded = load_model(model)
    saved = {name: tensor.clone().contiguous() for name, tensor in loaded.state_dict().items()}
    linear = [name for name, layer in loaded.named_modules() if type(layer) is torch.nn.Linear]
    if not linear:
        raise UnsupportedError("Nothing to quantize: the model has no linear layers.")
    for name in linear:
        weights = saved[f"{name}.weight"]
        largest = weights.abs().amax(1) if per_channel else weights.abs().max().repeat(len(weights))
        saved[f"{name}.scales"] = scales = largest.clamp(min=1e-12) / 127
        saved[f"{name}.weight"] = (weights / scales[:, None]).round().to(torch.int8)
    save_file(saved, out / INT8_WEIGHTS)


def mark_compiled(out: Path, *, model: Path) -> Facts:
    link_files(model, out)
    _copy_metadata(out, model, compiled=True)
    return Facts(
        notes=("torch.compile compiles in each new process's first call, which is not timed.",)
    )


def _copy_metadata(out: Path, model: Path, **changes: object) -> None:
    for file in (*model.glob("config.json"), *model.glob("*.py")):
        (out / file.name).unlink(missing_ok=True)
        shutil.copyfile(file, out / file.name)
    (out / LOADING).unlink(missing_ok=True)  # it may be a link to the input artifact's file
    (out / LOADING).write_text(json.dumps(json.loads((model / LOADING).read_bytes()) | changes))
