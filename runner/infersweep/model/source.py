"""A model's files, once they are found: a checkpoint, an adapter, a .pt2 or an ONNX file."""

import json
import shutil
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from infersweep.base.digests import digest, digest_files
from infersweep.base.graph_header import GraphHeader
from infersweep.errors import InputError
from infersweep.manifest import Model
from infersweep.model import programs
from infersweep.model.task_kinds import TASK_KINDS, architecture_of

_DESCRIPTIONS = (
    *("config.json", "*processor_config.json", "tokenizer*.json", "special_tokens_map.json"),
    *("added_tokens.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "*.model", "*.codes"),
)
"""Listed by name, so that other files in a user's folder never end up in a result or export."""
INDEX, _CODE = "*.index.json", "*.py"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_SENTENCE_TRANSFORMERS = (
    *("modules.json", "*/config.json", "*/model.safetensors"),
    *("config_sentence_transformers.json", "sentence_*_config.json"),
)
"""Exports get only their settings: Optimum would take the files for another library's model."""
BESIDE_WEIGHTS = (*_DESCRIPTIONS, INDEX, _CODE, ADAPTER_CONFIG, *_SENTENCE_TRANSFORMERS)


@dataclass(frozen=True)
class Source:
    kind: Literal["checkpoint", "onnx"]
    """Whatever PyTorch loads is a checkpoint. Among those, only a .pt2 has a `header`."""
    path: Path
    files: tuple[Path, ...]
    task: str
    trusted: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """The checkpoint's config.json. For a graph, that of the checkpoint it came from."""
    described_in: Path | None = None
    """The folder of its tokenizer or image processor."""
    commit: str | None = None
    header: GraphHeader | None = None
    base: "Source | None" = None
    """For an adapter, the checkpoint that it is merged into."""

    @cached_property
    def content(self) -> str:
        """The Hub's commit, or a hash of the files."""
        self.require_unchanged()
        own = self.commit or digest_files(self.files)
        return digest([own, self.base.content]) if self.base else own

    @property
    def all_files(self) -> tuple[Path, ...]:
        return self.files + (self.base.files if self.base else ())

    @property
    def auto_class(self) -> str:
        """The Transformers class that loads the checkpoint for its task."""
        if architecture_of(self.config).endswith("T5EncoderModel"):
            return "AutoModelForTextEncoding"
        return f"AutoModel{TASK_KINDS[self.task].head}"

    def copy_to(self, folder: Path) -> None:
        """Copies the files rather than linking them, since the user may overwrite them in place."""
        if self.kind == "checkpoint" and self.header:
            programs.save_flat(self.path, folder, self.trusted)
            return
        for file in self.files:
            shutil.copyfile(file, folder / file.name)

    def require_unchanged(self) -> None:
        """Refuses files that changed: new builds would be cached under the old content's hash."""
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self.all_files)]
        if vars(self).setdefault("_first_stats", stats) != stats:
            raise InputError(f"{self.path} changed during the sweep. Run it again, or on a copy.")

    @cached_property
    def digest(self) -> str:
        return digest([self.content, self.task, self.trusted, self.config])


def model_name(model: Model) -> str:
    path = Path(model.source or "").expanduser().absolute()
    name = path.stem if path.suffix.lower() in (".onnx", ".pt2") else path.name
    folder = path.parent.parent if path.parent.name == "onnx" else path.parent  # Optimum's layout
    return model.name or (folder.name if name == "model" else name)


def descriptions(folder: Path | None, with_code: bool = False) -> list[Path]:
    """The configuration, the tokenizer or image processor, and a trusted model's own code."""
    files = {file for pattern in _DESCRIPTIONS if folder for file in folder.glob(pattern)}
    return sorted(files) + (custom_code(folder) if folder and with_code else [])


def custom_code(folder: Path) -> list[Path]:
    """The model's Python files, if a config has auto_map. Otherwise they are unrelated scripts."""
    is_used = any(b'"auto_map"' in file.read_bytes() for file in folder.glob("*config.json"))
    return sorted(folder.glob(_CODE)) if is_used else []


def settings_in(file: Path) -> dict[str, Any]:
    """Reads a JSON object. Empty if the file does not exist."""
    try:
        return dict(json.loads(file.read_bytes())) if file.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {file} ({error}). Save the model again.") from None
