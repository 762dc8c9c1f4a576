"""Finds the other interpreter that a backend runs in, and runs steps there."""

import json
import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from infersweep.base.digests import library_version

_INTRODUCE = "import json, sys; print(json.dumps([sys.version.split()[0], sys.path[1:]]))"


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: str | None
    """None if there is no Python at `path`."""
    libraries: Mapping[str, str | None]

    def __fspath__(self) -> str:
        return self.path


def environment_python(name: str | None) -> str | None:
    """Where `make NAME-env` puts it: outside the checkout, so that any install finds it."""
    home = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))  # noqa: PTH111
    return name and str(home / "infersweep" / name / "bin" / "python")


def find_interpreter(python: str, libraries: tuple[str, ...]) -> Interpreter:
    try:
        version, path = _introduce(python)
    except (OSError, ValueError, subprocess.SubprocessError):
        return Interpreter(python, None, dict.fromkeys(libraries))
    return Interpreter(
        python, version, {n: library_version(n, path) for n in (*libraries, "numpy")}
    )


@cache
def _introduce(python: str) -> tuple[str, tuple[str, ...]]:
    # From the root, since -c imports from the working folder first, and 3.7 has no -P.
    command = [python, "-c", _INTRODUCE]
    done = subprocess.run(command, cwd="/", input=b"", capture_output=True, timeout=60, check=True)
    version, path = json.loads(done.stdout.strip().rpartition(b"\n")[2])
    return version, tuple(path)


def run_step(out: Path, *, python: Interpreter, function: str, **arguments: Any) -> None:
    from infersweep.serving.remote import Guest

    Guest(python, function).ask("build", arguments={"out": out, **arguments})
