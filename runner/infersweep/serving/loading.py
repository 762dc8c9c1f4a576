"""Loads a backend's session class in this process, from its plugin or from an export's copy."""

import builtins
import sys
from functools import cache
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from .tensors import Session

EXPORTED_MODULE, EXPORTED_CLASS = "session.py", "session.txt"
"""What an export adds to this package: the plugin's session module, and its class's name."""


def device_keywords(device: str) -> dict[str, str]:
    return {} if device == "cpu" else {"device": device}


def load_session(session: str, artifact: Path, threads: int, device: str) -> Session:
    """`session` is `module:Class`."""
    if session.startswith(f"{__package__}.session:"):
        _import_exported_module()
    loaded: Session = resolve_name(session)(artifact, threads, **device_keywords(device))
    return loaded


@cache
def _import_exported_module() -> None:
    """Plugins import from `infersweep.serving`. In an export, that name must mean this package."""

    def redirected_import(name: str, *more: Any, **options: Any) -> Any:
        return __import__(name.replace("infersweep.serving", str(__package__)), *more, **options)

    spec: Any = find_spec(f"{__package__}.session")
    module = sys.modules[spec.name] = module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected_import}
    spec.loader.exec_module(module)
