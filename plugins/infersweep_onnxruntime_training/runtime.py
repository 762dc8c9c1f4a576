"""What runs in the training environment."""

import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from infersweep.serving.tensors import Arrays, TensorSpec

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The package imports its PyTorch optimizers, unused here. A stub avoids gigabytes of torch.
sys.modules["onnxruntime.training.optim"] = ModuleType("optim")

import onnx  # noqa: E402
import onnxruntime  # noqa: E402
from onnxruntime.training import api, artifacts, onnxblock  # noqa: E402

_AS_IN_PYTORCH = 0  # the default adam_mode is Transformers' old AdamW, whose updates differ


def add_gradients(out: str, model: str, adamw: dict[str, Any]) -> None:
    graph = onnx.load(f"{model}/model.onnx")
    trained = json.loads(Path(model, "trained.json").read_bytes())
    os.chdir(out)  # generate_artifacts may write a scratch file into the working folder
    try:
        artifacts.generate_artifacts(
            graph,
            requires_grad=trained,
            loss=artifacts.LossType.CrossEntropyLoss,
            optimizer=onnxblock.optim.AdamW(
                betas=adamw["betas"], eps=adamw["eps"], weight_decay=adamw["weight_decay"]
            ),
        )
    except RuntimeError as error:
        raise NotImplementedError(f"ONNX Runtime cannot differentiate the model: {error}") from None
    optimizer = onnx.load("optimizer_model.onnx")
    (mode,) = (a for node in optimizer.graph.node for a in node.attribute if a.name == "adam_mode")
    mode.i = _AS_IN_PYTORCH
    onnx.save(optimizer, "optimizer_model.onnx")
    Path("eval_model.onnx").unlink()
    Path("adamw.json").write_text(json.dumps(adamw))


class OnnxRuntimeTrainer:
    def __init__(self, folder: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        self.module = api.Module(folder / "training_model.onnx", state, session_options=options)
        self.optimizer = api.Optimizer(folder / "optimizer_model.onnx", self.module)
        self.optimizer.set_learning_rate(json.loads((folder / "adamw.json").read_bytes())["lr"])
        self.inputs = dict.fromkeys(self.module.input_names(), TensorSpec("int64"))

    def run(self, inputs: Arrays) -> Arrays:
        loss = self.module(*(inputs[name] for name in self.inputs))
        self.optimizer.step()
        self.module.lazy_reset_grad()
        return {"loss": loss}
