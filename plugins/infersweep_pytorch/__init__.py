"""Transformers' own model, run eagerly: the source that a checkpoint's variants are held to."""

from typing import ClassVar

from infersweep.backend import Backend, Request
from infersweep.steps import Step


class PyTorch(Backend):
    session = "infersweep_pytorch.session:PyTorchSession"
    worker = "torch"
    libraries = ("torch", "transformers")
    extra = "pytorch"
    supports: ClassVar = {"source": ["checkpoint"]}

    def plan(self, request: Request) -> Step:
        return self.step("infersweep_pytorch.session:gather", {"source": request.source})
