"""Loads a checkpoint and runs it."""

import inspect
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import modeling_utils  # noqa: F401  (slow, so the fork server imports it once)

from infersweep.errors import JobError, listing
from infersweep.shapes import Arrays, TensorSpec
from infersweep.source import Source

_CLASSES = {
    "text-classification": "AutoModelForSequenceClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "image-classification": "AutoModelForImageClassification",
    "feature-extraction": "AutoModel",
}
_LOADING = "loading.json"


def gather(out: Path, *, source: Source) -> None:
    """Copies, never links: a user's file may be rewritten in place."""
    for file in source.files:
        is_model = file.suffix in (".safetensors", ".bin", ".py") or ".index." in file.name
        if is_model or file.name == "config.json":
            shutil.copyfile(file, out / file.name)
    (out / _LOADING).write_text(json.dumps({"task": source.task, "trusted": source.trusted}))


def load_model(folder: Path, task: str, trusted: bool) -> Any:
    model, report = getattr(transformers, _CLASSES[task]).from_pretrained(
        folder,
        dtype=torch.float32,
        trust_remote_code=trusted,
        use_safetensors=None if trusted else True,
        output_loading_info=True,
    )
    # Transformers fills these with random numbers. An encoder's pooler is not in its output.
    missing = [key for key in report["missing_keys"] if not key.startswith("pooler.")]
    if missing:
        raise JobError(
            f"The checkpoint has no weights for {listing(missing, 4)}: it was not trained for "
            f"{task}. Check model.task."
        )
    return model.eval()


class PyTorchSession:
    def __init__(self, folder: Path, threads: int) -> None:
        torch.set_num_threads(threads)
        self.model = load_model(folder, **json.loads((folder / _LOADING).read_bytes()))
        if self.model.main_input_name == "pixel_values":
            self.inputs = {"pixel_values": TensorSpec("float32")}
        else:
            names = ["input_ids", "attention_mask"]
            accepted = inspect.signature(self.model.forward).parameters
            # GPT-2 accepts segments, and would add a token's embedding for each.
            if "token_type_ids" in accepted and not self.model.config.model_type.startswith("gpt"):
                names.append("token_type_ids")
            self.inputs = dict.fromkeys(names, TensorSpec("int64"))

    def run(self, inputs: Arrays) -> Arrays:
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with torch.inference_mode():
            outputs = self.model(**tensors, return_dict=True)
        return {name: value.numpy() for name, value in outputs.items() if torch.is_tensor(value)}
