"""Transformers' own model: the source that a checkpoint's variants are held to, and a contender."""

from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.errors import UnsupportedError
from infersweep.steps import Step


class PyTorch(Backend):
    session = "infersweep_pytorch.session:PyTorchSession"
    profiler = "infersweep_pytorch.profiling:profile"
    worker = "torch"
    libraries = ("torch", "transformers")
    extra = "pytorch"
    supports: ClassVar = {
        "source": ["checkpoint"],
        "optimization": ["none", "compile"],
        "quantization": ["none", "dynamic_int8"],
        "precision": ["fp32", "fp16", "bf16"],
        "device": ["cpu", "cuda"],
        "measure.scope": ["model", "pipeline", "training_step"],
    }

    def session_for(self, scope: str) -> str:
        return f"{__name__}.training:Trainer" if scope == "training_step" else self.session

    def plan(self, request: Request) -> Step:
        manifest, quantization = request.manifest, request.manifest.quantization
        model = checkpoint(request)
        if request.task.trains:
            if manifest.lossy or manifest.optimization != "none" or manifest.profile:
                raise UnsupportedError("pytorch trains only eagerly, in fp32, and with no profile.")
            if manifest.backend.python:
                raise UnsupportedError("pytorch trains only here. Leave out backend.python.")
            return model
        if quantization.name != "none":
            if quantization.beyond("per_channel"):
                raise UnsupportedError("Of quantization's fields, pytorch takes only per_channel.")
            if (manifest.precision, manifest.optimization, manifest.device) != (
                "fp32",
                "none",
                "cpu",
            ):
                raise UnsupportedError(
                    "pytorch's dynamic_int8 runs only eagerly, beside fp32, on the CPU."
                )
            arguments = {"model": model, "per_channel": quantization.per_channel is not False}
            return self.step("infersweep_pytorch.build:quantize", arguments)
        if manifest.precision != "fp32":
            cpu = request.cpu if manifest.device == "cpu" else None
            arguments = {"model": model, "precision": manifest.precision, "cpu": cpu}
            model = self.step("infersweep_pytorch.build:halve", arguments)
        if manifest.optimization == "compile":
            model = self.step("infersweep_pytorch.build:mark_compiled", {"model": model})
        return model


def checkpoint(request: Request) -> Step:
    """The source's files. If it is to be trained and has no head, it gets a seeded one."""
    from infersweep.tasks.training import TextTraining  # the tasks are slow for --help

    backend, task = PyTorch(), request.task
    model = backend.step("infersweep_pytorch.build:gather", {"source": request.source})
    if isinstance(task, TextTraining) and not task.has_head:
        arguments = {"model": model, "classes": len(task.class_names)}
        return backend.step("infersweep_pytorch.build:add_head", arguments)
    return model
