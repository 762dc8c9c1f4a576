"""Targets: where a backend's sessions run, on what hardware, and with which libraries."""

import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from infersweep.base.digests import library_version
from infersweep.base.gpu import Gpu
from infersweep.base.hardware import Cpu
from infersweep.serving.loading import load_session
from infersweep.serving.remote import RemoteSession, RemoteWorker
from infersweep.serving.timing import MeteredSession
from infersweep.steps import install_advice
from infersweep.workers.pool import Import

_INTRODUCE = "import json, sys; print(json.dumps([sys.version.split()[0], sys.path[1:]]))"
_WITH_CUDA = {"onnxruntime-gpu": "[cuda,cudnn]"}

Metered = MeteredSession | RemoteSession


@dataclass(frozen=True)
class Target:
    """Runs sessions in our own Python, on this machine. All its fields are part of cache keys."""

    session: str
    """`module:Class`"""
    device: str
    cores: tuple[int, ...]
    cpu: Cpu
    gpu: Gpu | None
    runtime: tuple[str, ...]
    """The libraries that the session needs."""
    versions: Mapping[str, str | None] = field(hash=False)
    """The version there of each library that the backend needs, or None if it is missing."""
    python: str | None = None
    """The path of its Python, if that is not ours."""

    @property
    def imports(self) -> list[Import]:
        """What a worker imports before it opens a session."""
        return [Import(self.session)]

    def open(self, artifact: Path) -> Metered:
        os.sched_setaffinity(0, self.cores)
        threads = len(self.cores)
        return MeteredSession(lambda: load_session(self.session, artifact, threads, self.device))

    def beside_pipeline(self, libraries: Iterable[str]) -> list[str]:
        """Which of `libraries` are in the Python that runs the pipeline. Here, all of them are."""
        return list(libraries)

    def describe(self) -> dict[str, object] | None:
        """What a result records of a Python that is not ours."""
        return None

    def refusal(self, *, pipeline: bool, profile: bool, search: bool) -> str:
        """Why this target cannot do what the true flags ask for. Empty if it can."""
        return ""

    def missing(self, libraries: Sequence[str], extra: str | None) -> str:
        """Which library it lacks, and how to get that. The arguments are the backend's."""
        if not (name := next((name for name, found in self.versions.items() if not found), "")):
            return ""
        advice = install_advice(libraries, extra)
        if name not in libraries:  # a device's own build, which replaces the one for CPUs
            wanted = shlex.quote(name + _WITH_CUDA.get(name, ""))
            advice = f"Run: pip uninstall {name.removesuffix('-gpu')}; pip install {wanted}"
        return f"{name} is not installed. {advice}"


@dataclass(frozen=True)
class OtherPython(Target):
    """Runs sessions in another Python on this machine, through a pipe."""

    python: str = ""
    python_version: str | None = None
    """None if there is no Python at that path."""
    environment: str | None = None
    """The backend's name for it, as in `make NAME-env`."""

    @property
    def imports(self) -> list[Import]:
        return []

    def open(self, artifact: Path) -> Metered:
        os.sched_setaffinity(0, self.cores)
        return RemoteSession(self.python, self.session, artifact, len(self.cores), self.device)

    def beside_pipeline(self, libraries: Iterable[str]) -> list[str]:
        return []

    def describe(self) -> dict[str, object]:
        return {"python": self.python_version, "libraries": self.versions}

    def refusal(self, *, pipeline: bool, profile: bool, search: bool) -> str:
        if pipeline:
            return "runs in another interpreter than the pipeline. Use measure.scope=model."
        if profile:
            return "cannot time its operators here. Leave out profile=true."
        by_choice = search and not self.environment
        return "can search only in our interpreter. Leave out backend.python." * by_choice

    def missing(self, libraries: Sequence[str], extra: str | None) -> str:
        if not (names := [name for name, found in self.versions.items() if not found]):
            return ""
        problem = f"{self.python} lacks {', '.join(names)}"
        problem = problem if self.python_version else f"There is no Python at {self.python}"
        fix = f"Run `make {self.environment}-env`, or name" if self.environment else "Name"
        return f"{problem}. {fix} another with backend.python."


def in_other_python(ours: Target, python: str | None, environment: str | None) -> Target:
    """The same target in `python`, or else in the named environment. With neither, it is `ours`."""
    if not (python := python or (environment and environment_python(environment))):
        return ours
    version, versions = versions_in(python, ours.runtime)
    place = ours.session, ours.device, ours.cores, ours.cpu, ours.gpu, ours.runtime
    return OtherPython(*place, versions, python, version, environment)


def environment_python(name: str) -> str:
    """`make NAME-env` puts it outside the checkout, so that any install finds it."""
    home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")  # noqa: PTH111
    return f"{home}/infersweep/{name}/bin/python"


def versions_in(python: str, libraries: Sequence[str]) -> tuple[str | None, dict[str, str | None]]:
    """The version of another Python, and of these libraries and NumPy there. None is missing."""
    try:
        version, path = _introduce(python)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None, dict.fromkeys(libraries)
    return version, {name: library_version(name, path) for name in (*libraries, "numpy")}


@cache
def _introduce(python: str) -> tuple[str, tuple[str, ...]]:
    # From the root, since -c imports from the working folder first, and 3.7 has no -P.
    command = [python, "-c", _INTRODUCE]
    done = subprocess.run(command, cwd="/", input=b"", capture_output=True, timeout=60, check=True)
    version, path = json.loads(done.stdout.strip().rpartition(b"\n")[2])
    return version, tuple(path)


def run_step(out: Path, *, python: str, versions: object, function: str, **arguments: Any) -> None:
    """Builds in another Python. Its `versions` are there only to be part of the cache key."""
    RemoteWorker(python, function).ask("build", arguments={"out": out, **arguments})
