"""Loads a backend's session class in this process, from its plugin or from an export's copy."""

import builtins
import sys
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, cast
from uuid import uuid4

from .tensors import Session

EXPORTED_MODULE, EXPORTED_CLASS = "session.py", "session.txt"
"""What an export adds to this package: the plugin's session module, and its class's name."""


def device_keywords(device: str) -> dict[str, str]:
    return {} if device == "cpu" else {"device": device}


def load_session(session: str, artifact: Path, threads: int, device: str) -> Session:
    """`session` is `module:Class`, or `FILE.py:Class` in an export."""
    file, _, name = session.rpartition(":")
    module = _run_file(file, Path(file).read_bytes()) if file.endswith(".py") else None
    kind = getattr(module, name) if module else resolve_name(session)
    return cast(Session, kind(artifact, threads, **device_keywords(device)))


@cache
def _run_file(file: str, source: bytes) -> ModuleType:
    """Plugins import from `infersweep.serving`. In an export, that name must mean this package."""

    def own_import(name: str, *more: Any, **options: Any) -> Any:
        return __import__(name.replace("infersweep.serving", str(__package__)), *more, **options)

    module = ModuleType(f"{__package__}.session_{uuid4().hex}")  # a process may load several
    vars(module).update(__file__=file, __builtins__=vars(builtins) | {"__import__": own_import})
    sys.modules[module.__name__] = module
    exec(compile(source, file, "exec"), vars(module))
    return module
