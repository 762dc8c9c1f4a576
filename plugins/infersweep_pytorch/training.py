"""A session whose call is one step of fine-tuning."""

from pathlib import Path
from typing import Any

import torch

from infersweep.backend import ADAMW
from infersweep.serving.tensors import TensorSpec
from infersweep_pytorch.session import PyTorchSession


class PyTorchTrainer(PyTorchSession):
    """The model stays in eval mode, which turns dropout off and leaves gradients on."""

    def __init__(self, folder: Path, threads: int, device: str = "cpu") -> None:
        super().__init__(folder, threads, device)
        self.inputs["labels"] = TensorSpec("int64")
        # Fused AdamW is the default of Transformers' Trainer.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **ADAMW, fused=True)

    def forward(self, tensors: dict[str, Any]) -> Any:
        loss = self.model(**tensors, return_dict=True).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": loss.detach()}
