"""PyTorch through Transformers: the reference for checkpoints, and a backend to sweep."""

from dataclasses import replace
from typing import ClassVar

from infersweep.backend import Backend, Request, Source
from infersweep.backend.recipes import DYNAMIC_INT8
from infersweep.errors import UnsupportedError
from infersweep.steps import Step


class _Base(Backend):
    profiler = "infersweep_pytorch.profiling:profile"
    worker = "torch"
    libraries = ("torch", "transformers")
    extra = "pytorch"
    recipes = (replace(DYNAMIC_INT8, fields=("per_channel",)),)
    supports: ClassVar = {
        "source": ["checkpoint"],
        "optimization": ["none", "compile"],
        "precision": ["fp32", "fp16", "bf16"],
        "device": ["cpu", "cuda"],
        "measure.scope": ["model", "pipeline", "training_step"],
    }

    def runtime_for(self, source: Source) -> tuple[str, ...]:
        config = source.config
        backbone = (config.get("backbone_config") or {}).get("model_type")
        by_name = not backbone and config.get("backbone") and config.get("use_timm_backbone", True)
        uses_timm = "pretrained_cfg" in config or backbone == "timm_backbone" or by_name
        return ("timm", "torchvision") if uses_timm and not source.header else ()


class _Training(_Base):
    session = "infersweep_pytorch.training:PyTorchTrainer"

    def plan(self, request: Request) -> Step:
        manifest = request.manifest
        variant = manifest.optimization, manifest.quantization.name, manifest.precision
        if variant != ("none", "none", "fp32") or manifest.profile:
            raise UnsupportedError("pytorch trains only eagerly, in fp32, and with no profile.")
        if manifest.backend.python:
            raise UnsupportedError(
                "pytorch trains only in this interpreter. Leave out backend.python."
            )
        return checkpoint(request)


class PyTorch(_Base):
    session = "infersweep_pytorch.session:PyTorchSession"
    for_scope: ClassVar = {"training_step": _Training()}

    def plan(self, request: Request) -> Step:
        manifest, quantization = request.manifest, request.manifest.quantization
        model, setting = (
            checkpoint(request),
            (manifest.precision, manifest.optimization, manifest.device),
        )
        if request.source.header and (quantization.name, manifest.precision) != ("none", "fp32"):
            raise UnsupportedError("pytorch runs a .pt2 only as it is. Try backend=onnxruntime.")
        if quantization.name != "none":
            if setting != ("fp32", "none", "cpu"):
                raise UnsupportedError(
                    "pytorch's dynamic_int8 runs only eagerly, with precision=fp32, on the CPU."
                )
            arguments = {"model": model, "per_channel": quantization.per_channel is not False}
            return self.step("infersweep_pytorch.build:quantize", arguments)
        if manifest.precision != "fp32":
            cpu = request.cpu if manifest.device == "cpu" else None
            arguments = {"model": model, "precision": manifest.precision, "cpu": cpu}
            model = self.step("infersweep_pytorch.build:to_half_precision", arguments)
        if manifest.optimization == "compile":
            model = self.step("infersweep_pytorch.build:mark_compiled", {"model": model})
        return model


def checkpoint(request: Request) -> Step:
    """The checkpoint's files, with an adapter merged, and a seeded head if training needs one."""
    source, backend = request.source, PyTorch()
    model = backend.step("infersweep_pytorch.build:gather", {"source": source.base or source})
    model = replace(model, code=("infersweep",))
    if more := backend.runtime_for(source):
        model = replace(model, libraries=(*model.libraries, *more), extra="timm")
    if source.base:
        libraries, arguments = (*model.libraries, "peft"), {"model": model, "source": source}
        model = Step(
            "infersweep_pytorch.adapters:merge", arguments, backend.worker, libraries, "peft"
        )
    if classes := request.task.new_head_classes:
        return backend.step(
            "infersweep_pytorch.build:add_head", {"model": model, "classes": classes}
        )
    return model
