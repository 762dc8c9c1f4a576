"""What a backend plugin provides, and how the installed ones are found."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from infersweep.digests import library_version
from infersweep.errors import InputError, UnsupportedError, suggest
from infersweep.machine import FULL_RANGE_INT8, Cpu
from infersweep.manifest import Manifest, Record
from infersweep.serving.tensors import Shapes
from infersweep.source import Source
from infersweep.steps import Facts, Step

if TYPE_CHECKING:
    from infersweep.tasks.base import Task


@dataclass(frozen=True)
class Request:
    """All that a backend may build from."""

    manifest: Manifest
    task: "Task"
    shapes: Shapes
    gears: tuple[Shapes, ...]
    """All that the artifact must serve, the job's own shapes among them."""
    calibration: Step | None
    """Makes a folder of .npz files, each with the inputs of one call."""
    cpu: Cpu
    cores: tuple[int, ...]
    folder: Path
    """Where the job's artifact will be shown. A long step may write its progress there."""

    @property
    def source(self) -> Source:
        return self.task.source


class OperatorTime(NamedTuple):
    name: str
    kind: str
    seconds: float
    """In one call of the model."""


class Backend(ABC):
    """Builds artifacts and names their session. Its module must not import its library."""

    session: ClassVar[str]
    """`module:Class` of its Session. Exports copy the module: it may import only its library,
    NumPy and infersweep.serving."""
    profiler: ClassVar[str | None] = None
    """`module:function`, from (folder, threads, inputs, seconds) to a list of OperatorTime."""
    worker: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]]
    runtime: ClassVar[tuple[str, ...]] = ()
    """Those that the session needs, if not all."""
    extra: ClassVar[str | None] = None
    """The extra of infersweep that installs `libraries`."""
    supports: ClassVar[Mapping[str, Sequence[str]]] = {}
    """The values that it honours of each setting in PLAIN, where those are not all."""
    options: ClassVar[type[Record]] = Record
    """The schema of its own keys under `backend`."""
    fixes_shapes: ClassVar[bool] = False
    """Whether its artifact serves only the request's gears, and no other shape."""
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
    "precision": ("fp32",),
}


def plan_build(backend: Backend, request: Request) -> Step:
    """Raises UnsupportedError unless every setting is honoured and every library installed."""
    manifest, name = request.manifest, request.manifest.backend.name
    wanted = {
        "source": request.source.kind,
        "optimization": manifest.optimization,
        "quantization": manifest.quantization.name,
        "precision": manifest.precision,
    }
    for key, value in wanted.items():
        offered = backend.supports.get(key, PLAIN[key])
        if value not in offered:
            raise UnsupportedError(f"{name} has no {key}={value}, only {', '.join(offered)}.")
    for option in manifest.backend.options.keys() - backend.options.model_fields.keys():
        raise UnsupportedError(f"{name} has no option backend.{option}.")
    if manifest.profile and not backend.profiler:
        raise UnsupportedError(f"{name} cannot time its operators. Leave out profile=true.")
    last = backend.plan(request)
    users: list[Backend | Step] = [backend, *last.chain()]
    for user in users:
        if missing := [library for library in user.libraries if not library_version(library)]:
            raise UnsupportedError(f"{missing[0]} is not installed. {install_advice(user)}")
    return last


def int8_facts(full_range: bool, saturates: bool) -> Facts:
    """For an artifact with signed int8 weights, built on a CPU that `saturates` or not."""
    risk = (
        "This CPU has no VNNI, so full-range int8 products saturate: use "
        "quantization=dynamic_int8, or quantization.reduce_range=true."
    )
    return (
        Facts(risk=risk if saturates else "", cpu_needs=(FULL_RANGE_INT8,))
        if full_range
        else Facts()
    )


def halved_only(runtime: str, precision: str) -> str:
    return f"{precision} halves the weights, but on this CPU {runtime} still computes in fp32."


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
