"""Loads a checkpoint and runs it."""

import inspect
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers import modeling_utils
from transformers.models.auto import modeling_auto  # slow, so the fork server imports it once

from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec

LOADING, INT8_WEIGHTS = "loading.json", "int8.safetensors"
# Transformers patches torch.nn.Module while it loads, so two loads at once corrupt each other. Each
# export has its own copy of this file, so the lock is kept where all the copies find it.
_LOADING_LOCK = vars(torch).setdefault("_infersweep_loading", threading.Lock())


def _auto_class(loading: dict[str, Any]) -> Any:
    if "auto_class" in loading:
        return getattr(modeling_auto, loading["auto_class"])
    # Artifacts of format 1 store only the task.
    return transformers.pipelines.SUPPORTED_TASKS[loading["task"]]["pt"][0]


def from_pretrained(folder: Path, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and Transformers' loading report, which lists missing weights."""
    loading = json.loads((folder / LOADING).read_bytes())
    model, report = _auto_class(loading).from_pretrained(
        folder,
        dtype=getattr(torch, loading["dtype"]),
        trust_remote_code=loading["trusted"],
        use_safetensors=None if loading["trusted"] else True,
        output_loading_info=True,
        **settings,
    )
    return model, report


def load_model(folder: Path) -> Any:
    loading = json.loads((folder / LOADING).read_bytes())
    if (folder / INT8_WEIGHTS).exists():
        kind, trusted = _auto_class(loading), loading["trusted"]
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        with modeling_utils.no_init_weights():
            model = kind.from_config(config, trust_remote_code=trusted, dtype=torch.float32)
        return _with_int8_weights(model, load_file(folder / INT8_WEIGHTS)).eval()
    model, report = from_pretrained(folder)
    # Missing weights would be random. An encoder's pooler is exempt: its output is not used.
    if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
        raise RefusedError(
            f"The checkpoint has no weights for {', '.join(missing[:4])}: it was not trained for "
            f"{loading['task']}. Check model.task."
        )
    return model.eval()


def _with_int8_weights(model: Any, saved: dict[str, Any]) -> Any:
    """Rebuilds the quantized layers, which PyTorch can save only as a pickle."""
    scales = {
        key.removesuffix(".scales"): saved.pop(key)
        for key in list(saved)
        if key.endswith(".scales")
    }
    weights = {name: saved.pop(f"{name}.weight") for name in scales}
    model.load_state_dict(saved, strict=False)
    for name, scale in scales.items():
        zeros, values = torch.zeros(len(scale), dtype=torch.long), weights[name] * scale[:, None]
        layer = torch.ao.nn.quantized.dynamic.Linear(*values.shape[::-1])
        packed = torch.quantize_per_channel(values, scale, zeros, 0, torch.qint8)
        layer.set_weight_bias(packed, model.get_submodule(name).bias)
        model.set_submodule(name, layer)
    return model


class PyTorchSession:
    def __init__(self, folder: Path, threads: int, device: str = "cpu") -> None:
        torch.set_num_threads(threads)
        if device == "cuda":
            if not torch.cuda.is_available():
                raise RefusedError(
                    f"PyTorch {torch.__version__} finds no GPU. Install its CUDA build."
                )
            # TF32 has 10 mantissa bits. Convolutions default to it, as do matmuls in some
            # containers.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        with _LOADING_LOCK:
            self.model = model = load_model(folder).to(device)
        self.dtype, self.device = model.dtype, model.device.type
        if model.main_input_name == "pixel_values":
            self.inputs = {"pixel_values": TensorSpec("float32")}
        else:
            names = ["input_ids", "attention_mask"]
            accepted = inspect.signature(model.forward).parameters
            # GPT-2 accepts token_type_ids, but would add a word embedding for each.
            if "token_type_ids" in accepted and not model.config.model_type.startswith("gpt"):
                names.append("token_type_ids")
            self.inputs = dict.fromkeys(names, TensorSpec("int64"))
        if json.loads((folder / LOADING).read_bytes())["compiled"]:
            self.model = torch.compile(model, options={"freezing": True})

    def run(self, inputs: Arrays) -> Arrays:
        outputs = self.forward(self._tensors(inputs))
        return {name: v.cpu().float().numpy() for name, v in outputs.items() if torch.is_tensor(v)}

    def staged(self, inputs: Arrays) -> Callable[[], None]:
        tensors, wait = self._tensors(inputs), torch.get_device_module(self.device).synchronize

        def call() -> None:
            self.forward(tensors)
            wait()

        return call

    def forward(self, tensors: dict[str, Any]) -> Any:
        with torch.inference_mode():
            return self.model(**tensors, return_dict=True)

    def _tensors(self, inputs: Arrays) -> dict[str, Any]:
        return {
            name: torch.from_numpy(array).to(
                self.device, self.dtype if name == "pixel_values" else None
            )
            for name, array in inputs.items()
        }
