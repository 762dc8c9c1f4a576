"""What a backend plugin provides, and how the installed ones are found."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from infersweep.digests import library_version
from infersweep.errors import InputError, UnsupportedError, suggest
from infersweep.machine import Cpu
from infersweep.manifest import Manifest, Record
from infersweep.shapes import Arrays, Shapes, TensorSpec
from infersweep.source import Source
from infersweep.steps import Step

if TYPE_CHECKING:
    from infersweep.tasks.base import Task


class Session(Protocol):
    """A loaded artifact. Its class is called as `Session(folder, threads)`, in a worker."""

    inputs: Mapping[str, TensorSpec]

    def run(self, inputs: Arrays) -> Arrays: ...


@dataclass(frozen=True)
class Request:
    """All that a backend may build from."""

    manifest: Manifest
    task: "Task"
    shapes: Shapes
    cpu: Cpu
    cores: tuple[int, ...]
    folder: Path
    """Where the job's artifact will be shown. A long step may write its progress there."""

    @property
    def source(self) -> Source:
        return self.task.source


class Backend(ABC):
    """Builds artifacts and names their session. Its module must not import its library."""

    session: ClassVar[str]
    """`module:Class` of its Session."""
    worker: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]]
    extra: ClassVar[str | None] = None
    """The extra of infersweep that installs `libraries`."""
    supports: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The values that it honours of each setting in PLAIN, where those are not all."""
    options: ClassVar[type[Record]] = Record
    """The schema of its own keys under `backend`."""
    tunes: ClassVar[bool] = False
    """Whether it reads `tuning`. If not, a sweep over those keys makes one job of it."""

    @abstractmethod
    def plan(self, request: Request) -> Step:
        """The last step of the chain that builds the artifact. May raise UnsupportedError."""

    def step(self, function: str, arguments: Mapping[str, Any], **more: Any) -> Step:
        """A step that uses this backend's worker and libraries."""
        return Step(function, arguments, self.worker, self.libraries, self.extra, **more)


PLAIN: Mapping[str, Sequence[str]] = {
    "source": ("checkpoint", "onnx"),
    "optimization": ("none",),
    "quantization": ("none",),
}


def plan_build(backend: Backend, request: Request) -> Step:
    """Raises UnsupportedError unless every setting is honoured and every library installed."""
    manifest, name = request.manifest, request.manifest.backend.name
    wanted = {
        "source": request.source.kind,
        "optimization": manifest.optimization,
        "quantization": manifest.quantization.name,
    }
    for key, value in wanted.items():
        offered = backend.supports.get(key, PLAIN[key])
        if value not in offered:
            raise UnsupportedError(f"{name} has no {key}={value}, only {', '.join(offered)}.")
    for option in manifest.backend.options.keys() - backend.options.model_fields.keys():
        raise UnsupportedError(f"{name} has no option backend.{option}.")
    last = backend.plan(request)
    users: list[Backend | Step] = [backend, *last.chain()]
    for user in users:
        if missing := [library for library in user.libraries if not library_version(library)]:
            raise UnsupportedError(f"{missing[0]} is not installed. {install_advice(user)}")
    return last


def install_advice(user: Backend | Step) -> str:
    what = f"'infersweep[{user.extra}]'" if user.extra else " ".join(user.libraries)
    return f"Install it with: pip install {what}"


@cache
def installed_backends() -> dict[str, Backend]:
    backends: dict[str, Backend] = {}
    for point in entry_points(group="infersweep.backends"):
        try:
            backends[point.name] = point.load()()
        except Exception as error:  # one broken plugin must not stop the others
            package = point.dist.name if point.dist else point.module
            backends[point.name] = _Broken(
                f"Its plugin cannot be imported ({error}). Mend it with: "
                f"pip install --force-reinstall {package}"
            )
    return backends


def find_backend(name: str) -> Backend:
    if name not in installed_backends():
        raise InputError(f"There is no backend named {name}. {suggest(name, installed_backends())}")
    return installed_backends()[name]


class _Broken(Backend):
    libraries = ()

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def plan(self, request: Request) -> Step:
        raise UnsupportedError(self.reason)
