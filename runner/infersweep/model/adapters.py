"""Reads a PEFT adapter: its base model, its task, and the classes of its own head."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from infersweep.errors import InputError
from infersweep.manifest import Model
from infersweep.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Source,
    descriptions,
    settings_in,
)
from infersweep.model.task_kinds import TASK_KINDS, inferred_task

PICKLED_WEIGHTS = "adapter_model.bin"
_TASKS = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_HEAD = re.compile(r"base_model\.model\.(classifier|score)(\.out_proj|\.\d+)?\.weight")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    weights: Path
    base: Model

    def on(self, base: Source, commit: str | None) -> Source:
        """The merged model. The adapter's folder may bring its own config and tokenizer."""
        config = base.config | self._classes(base.config) | settings_in(self.folder / "config.json")
        config["architectures"] = [f"Adapted{TASK_KINDS[base.task].head or 'Model'}"]
        brings_own = any(file.name != "config.json" for file in descriptions(self.folder))
        return replace(
            base,
            path=self.folder,
            files=(self.weights, self.folder / ADAPTER_CONFIG),
            config=config,
            described_in=self.folder if brings_own else base.described_in,
            commit=commit,
            base=base,
        )

    def _classes(self, config: dict[str, Any]) -> dict[str, Any]:
        """PEFT does not save the classes. Only the size of the head says how many there are."""
        from safetensors import SafetensorError, safe_open

        count = len(self.base.labels) if isinstance(self.base.labels, tuple) else 0
        try:
            if self.weights.name == ADAPTER_WEIGHTS:
                with safe_open(self.weights, "numpy") as file:
                    for name in filter(_HEAD.fullmatch, file.keys()):
                        count = file.get_slice(name).get_shape()[0]
        except SafetensorError as error:
            raise InputError(f"Cannot read {self.weights} ({error}). Save it again.") from None
        if count in (0, len(config.get("id2label") or "01")):
            return {}
        return {"id2label": {str(n): f"LABEL_{n}" for n in range(count)}, "problem_type": None}


def read(folder: Path, model: Model) -> Adapter:
    settings, weights = settings_in(folder / ADAPTER_CONFIG), folder / ADAPTER_WEIGHTS
    if not weights.exists() and not (
        model.trust and (weights := folder / PICKLED_WEIGHTS).exists()
    ):
        raise InputError(
            f"{model.source} has no {ADAPTER_WEIGHTS}. An {PICKLED_WEIGHTS} is a pickle, which can "
            "run code: if it has one and you trust it, add model.trust=true."
        )
    if settings.get("num_virtual_tokens"):
        raise InputError(
            f"{model.source} adds virtual tokens ({settings.get('peft_type')}), so it cannot be "
            "merged into its base. Export it to ONNX, and give that file."
        )
    if str(settings.get("task_type")).endswith("_LM"):
        raise InputError(f"{model.source} is for text generation, which infersweep does not run.")
    if not (name := settings.get("base_model_name_or_path")):
        raise InputError(
            f"Name the base model in {folder / ADAPTER_CONFIG}: base_model_name_or_path."
        )
    beside = [home / name for home in (Path(), folder, folder.parent) if (home / name).is_dir()]
    trained_as = {"architectures": [(settings.get("auto_mapping") or {}).get("base_model_class")]}
    task = model.task or _TASKS.get(settings.get("task_type", "")) or inferred_task(trained_as)
    where = {"source": str(beside[0])} if beside else {"revision": settings.get("revision")}
    return Adapter(
        folder, weights, model.replace(**{"source": name, "revision": None} | where, task=task)
    )
