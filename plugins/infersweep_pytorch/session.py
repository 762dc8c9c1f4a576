"""Loads a checkpoint and runs it."""

import inspect
import json
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from infersweep.serving.host import import_torchvision
from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec, format_shapes

import_torchvision()

# These are slow, so they are named here for the fork server to import once.
import transformers  # noqa: E402
from transformers import initialization, modeling_utils  # noqa: E402, F401
from transformers.models.auto import modeling_auto  # noqa: E402

LOADING, INT8_WEIGHTS, PROGRAM = "loading.json", "int8.safetensors", "model.pt2"
_FORMAT_1_HEADS = {
    "text-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
    "image-classification": "ForImageClassification",
}
# Transformers patches torch.nn.Module while it loads, so two loads at once corrupt each other. Each
# export has its own copy of this file, so the lock is kept where all the copies find it.
_LOADING_LOCK = vars(torch).setdefault("_infersweep_loading", threading.Lock())


def _auto_class(loading: dict[str, Any]) -> Any:
    name = loading.get("auto_class") or f"AutoModel{_FORMAT_1_HEADS.get(loading['task'], '')}"
    return getattr(modeling_auto, name)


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


def load_model(folder: Path, **settings: Any) -> Any:
    loading = json.loads((folder / LOADING).read_bytes())
    if (folder / INT8_WEIGHTS).exists():
        kind, trusted = _auto_class(loading), loading["trusted"]
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        with initialization.no_init_weights():
            model = kind.from_config(config, trust_remote_code=trusted, dtype=torch.float32)
        return _with_int8_weights(model, load_file(folder / INT8_WEIGHTS)).eval()
    model, report = from_pretrained(folder, **settings)
    require_weights(model, report["missing_keys"], loading["task"])
    return model.eval()


def require_weights(model: Any, missing: Collection[str], task: str) -> None:
    """Missing weights would be random. An encoder can do without its pooler, which is dropped."""
    if any(key.startswith("pooler.") for key in missing):
        model.pooler = None
    if others := sorted(key for key in missing if not key.startswith("pooler.")):
        cause = f"it was not trained for {task}. Check model.task."
        if all(".pooler." in key for key in others):
            cause = "its pooler was not saved. For an adapter, add `pooler` to modules_to_save."
        raise RefusedError(f"The checkpoint has no weights for {', '.join(others[:4])}: {cause}")


def _with_int8_weights(model: Any, saved: dict[str, Any]) -> Any:
    """Rebuilds the quantized layers, which PyTorch can save only as a pickle."""
    scales = {
        key.removesuffix(".scales"): saved.pop(key)
        for key in list(saved)
        if key.endswith(".scales")
    }
    weights = {name: saved.pop(f"{name}.weight") for name in scales}
    missing = model.load_state_dict(saved, strict=False).missing_keys
    require_weights(model, {*missing} - {f"{name}.weight" for name in scales}, "this task")
    for name, scale in scales.items():
        zeros, values = torch.zeros(len(scale), dtype=torch.long), weights[name] * scale[:, None]
        layer = torch.ao.nn.quantized.dynamic.Linear(*values.shape[::-1])
        packed = torch.quantize_per_channel(values, scale, zeros, 0, torch.qint8)
        layer.set_weight_bias(packed, model.get_submodule(name).bias)
        model.set_submodule(name, layer)
    return model


class Checkpoint:
    """Calls a Transformers model on named tensors."""

    def __init__(self, model: Any, task: str) -> None:
        self.model, self.embeds_images = model, task == "image-feature-extraction"
        self.forward, self.dtype = model, model.dtype
        accepted, self.options = inspect.signature(model.forward).parameters, {"return_dict": True}
        if "use_cache" in accepted:
            self.options["use_cache"] = False
        if self.embeds_images or model.main_input_name == "pixel_values":
            self.inputs = {"pixel_values": TensorSpec("float32")}
            self.forward = getattr(model, "get_image_features", model)  # as CLIP has two towers
            self.masks_padding = "pixel_mask" in accepted
            return
        names = ["input_ids", "attention_mask"]
        # GPT-2 accepts token_type_ids, but would add a word embedding for each.
        has_segments = getattr(model.config, "type_vocab_size", 2) > 1
        if "token_type_ids" in accepted and has_segments and "gpt" not in model.config.model_type:
            names.append("token_type_ids")
        self.inputs = dict.fromkeys(names, TensorSpec("int64"))

    def __call__(self, tensors: dict[str, Any]) -> Any:
        if "pixel_values" in tensors:
            tensors = {"pixel_values": (pixels := tensors["pixel_values"].to(self.dtype))}
            if self.masks_padding:  # padding is whole rows and columns of zeros
                sizes = pixels.abs().amax(1)
                rows, columns = sizes.amax(2, keepdim=True), sizes.amax(1, keepdim=True)
                tensors["pixel_mask"] = (rows > 0) & (columns > 0)
        outputs = self.forward(**tensors, **self.options)
        if not self.embeds_images:
            return outputs
        pooled = outputs.get("image_embeds", outputs.get("pooler_output"))
        if pooled is None:  # the class token, which is what such a model's classifier reads
            pooled = outputs["last_hidden_state"][:, 0]
        return {"image_embeds": pooled.flatten(1)}


class Program:
    """Calls a program from torch.export, which infersweep saved to take and give plain tuples."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        from torch.export.passes import move_to_device_pass

        signature = json.loads((folder / "signature.json").read_bytes())
        self.exported = move_to_device_pass(torch.export.load(folder / PROGRAM), device)
        self.model = self.forward = self.exported.module()
        self.outputs, self.inputs = signature["outputs"], dict[str, TensorSpec]()
        for name, spec in signature["inputs"].items():
            self.inputs[name] = TensorSpec(spec["dtype"], tuple(spec["dims"]))
        specs = self.exported.graph_signature.input_specs
        self._arguments = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
        nodes = self.exported.graph.find_nodes(op="placeholder")
        self._dtypes = {n.name: n.meta["val"].dtype for n in nodes if n.name in self.inputs}
        self._guards = compile(
            " and ".join(["True", *map("({})".format, signature["guards"])]), "", "eval"
        )

    def __call__(self, tensors: dict[str, Any]) -> Any:
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if not eval(self._guards, {"shapes": shapes}):  # they were checked to be plain arithmetic
            raise RefusedError(
                f"The program does not hold for {format_shapes(shapes)}: the model takes another "
                "path at that size. Export it with an example of that size."
            )
        given = (
            tensors[one.name].to(self._dtypes[one.name]) if one.name in tensors else one.value
            for one in self._arguments
        )
        return dict(zip(self.outputs, self.forward(*given), strict=True))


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
        loading, self.device = json.loads((folder / LOADING).read_bytes()), device
        self.loaded: Checkpoint | Program
        with _LOADING_LOCK:
            if (folder / PROGRAM).exists():
                self.loaded = Program(folder, device)
            else:
                self.loaded = Checkpoint(load_model(folder).to(device), loading["task"])
        self.model, self.inputs = self.loaded.model, self.loaded.inputs
        if loading["compiled"]:
            self.loaded.forward = torch.compile(self.loaded.forward, options={"freezing": True})

    def run(self, inputs: Arrays) -> Arrays:
        outputs = self.forward(self._tensors(inputs)).items()
        return {name: _array(value) for name, value in outputs if name and torch.is_tensor(value)}

    def staged(self, inputs: Arrays) -> Callable[[], None]:
        tensors, wait = self._tensors(inputs), torch.get_device_module(self.device).synchronize

        def call() -> None:
            self.forward(tensors)
            wait()

        return call

    def forward(self, tensors: dict[str, Any]) -> Any:
        with torch.inference_mode():
            return self.loaded(tensors)

    def _tensors(self, inputs: Arrays) -> dict[str, Any]:
        return {name: torch.from_numpy(array).to(self.device) for name, array in inputs.items()}


def _array(tensor: Any) -> Any:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return (tensor.float() if is_half else tensor).cpu().numpy()
