"""Fine-tuning on ONNX Runtime.

Its training build also imports as `onnxruntime`, so it needs a separate environment.
"""

from typing import ClassVar

from infersweep.backend import ADAMW, Backend, Request
from infersweep.steps import Step
from infersweep_pytorch import PyTorch, checkpoint


class OnnxRuntimeTraining(Backend):
    session = "infersweep_onnxruntime_training.runtime:OnnxRuntimeTrainer"
    worker = PyTorch.worker  # making the batch needs Transformers
    libraries = ("onnxruntime-training-cpu", "onnx")
    environment = "training"
    supports: ClassVar = {"source": ["checkpoint"], "measure.scope": ["training_step"]}

    def plan(self, request: Request) -> Step:
        exported = PyTorch().step(
            f"{__name__}.export:export",
            {"model": checkpoint(request), "shape": request.shapes["input_ids"]},
            code=("infersweep_pytorch", "infersweep_onnx"),
        )
        arguments = {"model": exported, "adamw": ADAMW}
        return self.guest_step(request, f"{__name__}.runtime:add_gradients", arguments)
