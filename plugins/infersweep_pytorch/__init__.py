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
    }

    def plan(self, request: Request) -> Step:
        manifest, quantization = request.manifest, request.manifest.quantization
        model = self.step("infersweep_pytorch.build:gather", {"source": request.source})
        if quantization.name != "none":
            if quantization.beyond("per_channel"):
                raise UnsupportedError("Of quantization's fields, pytorch takes only per_channel.")
            if manifest.precision != "fp32" or manifest.optimization != "none":
                raise UnsupportedError("pytorch's dynamic_int8 runs only eagerly, and beside fp32.")
            arguments = {"model": model, "per_channel": quantization.per_channel is not False}
            return self.step("infersweep_pytorch.build:quantize", arguments)
        if manifest.precision != "fp32":
            arguments = {"model": model, "precision": manifest.precision, "cpu": request.cpu}
            model = self.step("infersweep_pytorch.build:halve", arguments)
        if manifest.optimization == "compile":
            model = self.step("infersweep_pytorch.build:mark_compiled", {"model": model})
        return model
