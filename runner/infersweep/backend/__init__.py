"""What a backend plugin provides, and how the installed ones are found."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pydantic import ConfigDict

from infersweep.backend.recipes import STANDARD, Recipe
from infersweep.backend.targets import Target, environment_python, in_other_python, versions_in
from infersweep.base.digests import library_version
from infersweep.base.gpu import this_gpu
from infersweep.base.hardware import Cpu, this_cpu
from infersweep.errors import InputError, UnsupportedError, suggest
from infersweep.manifest import Manifest, Record
from infersweep.model.source import Source
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step, install_advice
from infersweep.tasks.base import Task

__all__ = ["ADAMW", "PLAIN", "Backend", "Cpu", "OperatorTime", "Options", "Request", "Source"]

ADAMW = {"lr": 2e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
"""The optimizer's settings for every backend that trains, so that their losses can be compared."""


@dataclass(frozen=True)
class Request:
    """What a backend is told of a job."""

    manifest: Manifest
    task: Task
    shapes: Shapes
    gears: tuple[Shapes, ...]
    """All the shapes that the artifact must serve. The job's own are among them."""
    calibration: Step | None
    """Makes a folder of .npz files, each with the inputs of one call."""
    cores: tuple[int, ...]
    folder: Path
    """Where the job's artifact will be shown. A long step may write its progress there."""

    @property
    def source(self) -> Source:
        return self.task.source

    @property
    def backend(self) -> "Backend":
        return backend_for(self.manifest)

    @cached_property
    def target(self) -> Target:
        return self.backend.target(self.manifest, self.cores)

    @property
    def cpu(self) -> Cpu:
        return self.target.cpu


class Options(Record):
    """A backend's own keys under `backend`. Each defaults to None; --help shows its docstring."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class OperatorTime(NamedTuple):
    name: str
    kind: str
    seconds: float
    """Its time in one call of the model."""


class Backend(ABC):
    """Builds artifacts and names their session. Its module must not import its library."""

    session: ClassVar[str]
    """`module:Class` of its Session. Exports copy the module: it may import only its library,
    NumPy and infersweep.serving. Off the CPU, it also gets the keyword `device`."""
    profiler: ClassVar[str | None] = None
    """`module:function`, from (folder, threads, inputs, seconds) to a list of OperatorTime."""
    worker: ClassVar[str]
    """Backends of one worker share a process's imports. Libraries that clash need their own."""
    libraries: ClassVar[tuple[str, ...]]
    """The distributions that it needs."""
    runtime: ClassVar[tuple[str, ...]] = ()
    """The subset of `libraries` that the session needs. Empty means all."""
    extra: ClassVar[str | None] = None
    """The extra of infersweep that installs `libraries`."""
    environment: ClassVar[str | None] = None
    """If `libraries` cannot live beside ours: the name of the environment that has them."""
    supports: ClassVar[Mapping[str, Sequence[str]]] = {}
    """For each setting in PLAIN, the values that it supports, if they differ from the default."""
    recipes: ClassVar[Sequence[Recipe]] = ()
    """The quantizations that it can build."""
    for_scope: ClassVar[Mapping[str, "Backend"]] = {}
    """Other backends that take over in some scopes, as training needs its own steps and session."""
    options: ClassVar[type[Record]] = Options
    fixes_shapes: ClassVar[bool] = False
    """Whether its artifact serves only the request's gears, and no other shape."""
    tunes: ClassVar[bool] = False
    """Whether it reads `tuning`. If not, a sweep over those keys makes one job of it."""

    @abstractmethod
    def plan(self, request: Request) -> Step:
        """The last step of the chain that builds the artifact. May raise UnsupportedError."""

    def complete(self, manifest: Manifest) -> Manifest:
        """Fills in keys from its own config file, before jobs are made. May raise InputError."""
        return manifest

    def settings_files(self, request: Request) -> Mapping[str, str]:
        """Config files to write to the job's convert/ folder, even if nothing can be built."""
        return {}

    def runtime_on(self, device: str) -> tuple[str, ...]:
        return self.runtime or self.libraries

    def runtime_for(self, source: Source) -> tuple[str, ...]:
        """More libraries that its session needs for this model. Its steps must name them too."""
        return ()

    def exports(self, source: Source) -> bool:
        """Whether it gets this model through `exporter`, as a backend that reads ONNX does."""
        return source.kind == "checkpoint" and "onnx" in self.offers("source")

    @property
    def install_advice(self) -> str:
        return install_advice(self.libraries, self.extra)

    def offers(self, key: str) -> Sequence[str]:
        declared = [recipe.name for recipe in self.recipes if key == "quantization"]
        return [*self.supports.get(key, PLAIN[key]), *declared]

    def recipe(self, name: str) -> Recipe:
        """Its own recipe of that name, or else the one that another backend knows."""
        own = (recipe for recipe in self.recipes if recipe.name == name)
        if not (found := next(own, None) or known_recipes().get(name)):
            advice = suggest(name, known_recipes())
            raise InputError(f"There is no quantization named {name}. {advice}")
        return found

    def target(self, manifest: Manifest, cores: tuple[int, ...] = ()) -> Target:
        device, runtime = manifest.device, self.runtime_on(manifest.device)
        versions = {name: library_version(name) for name in (*self.libraries, *runtime)}
        gpu = this_gpu() if device == "cuda" else None
        ours = Target(self.session, device, cores, this_cpu(), gpu, runtime, versions)
        return in_other_python(ours, manifest.backend.python, self.environment)

    def guest_step(self, request: Request, function: str, arguments: Mapping[str, Any]) -> Step:
        """A step that runs in its `environment`. The function gets its arguments through JSON."""
        target = request.target
        return _step_in(target.python, target.describe(), self.worker, function, arguments)

    def step(self, function: str, arguments: Mapping[str, Any], **more: Any) -> Step:
        """A step that uses this backend's worker and libraries."""
        return Step(function, arguments, self.worker, self.libraries, self.extra, **more)


def environment_step(
    name: str, libraries: tuple[str, ...], function: str, arguments: Mapping[str, Any]
) -> Step:
    """A step that runs in the environment that `make NAME-env` installs, for any backend."""
    python = environment_python(name)
    _, versions = versions_in(python, libraries)
    if missing := [library for library, version in versions.items() if not version]:
        raise UnsupportedError(
            f"{missing[0]} needs an environment of its own. Run `make {name}-env`."
        )
    return _step_in(python, versions, "data", function, arguments)


def _step_in(
    python: str | None, versions: object, worker: str, function: str, arguments: Mapping[str, Any]
) -> Step:
    own = {"python": python, "versions": versions, "function": function, **arguments}
    return Step("infersweep.backend.targets:run_step", own, worker, code=(function,))


PLAIN: Mapping[str, Sequence[str]] = {
    "source": ("checkpoint", "onnx"),
    "optimization": ("none",),
    "quantization": ("none",),
    "precision": ("fp32",),
    "device": ("cpu",),
    "measure.scope": ("model", "pipeline"),
}


@cache
def installed_backends() -> dict[str, Backend]:
    backends: dict[str, Backend] = {}
    for point in entry_points(group="infersweep.backends"):
        try:
            backends[point.name] = point.load()()
        except Exception as error:  # one broken plugin must not stop the others
            package = point.dist.name if point.dist else point.module
            backends[point.name] = _Broken(
                f"Its plugin cannot be imported ({error}). Reinstall it with: "
                f"pip install --force-reinstall {package}"
            )
    return backends


def backend_options() -> dict[str, str]:
    """What each key of an installed backend means."""
    return {
        key: f"{name}: {field.description or ''}"
        for name, backend in installed_backends().items()
        for key, field in backend.options.model_fields.items()
    }


def find_backend(name: str) -> Backend:
    if name not in installed_backends():
        raise InputError(f"There is no backend named {name}. {suggest(name, installed_backends())}")
    return installed_backends()[name]


def backend_for(manifest: Manifest) -> Backend:
    backend = find_backend(manifest.backend.name)
    return backend.for_scope.get(manifest.measure.scope, backend)


def known_recipes() -> dict[str, Recipe]:
    declared = (recipe for backend in installed_backends().values() for recipe in backend.recipes)
    return {recipe.name: recipe for recipe in (*declared, *STANDARD)}


def recipe_of(manifest: Manifest) -> Recipe:
    return backend_for(manifest).recipe(manifest.quantization.name)


def is_calibrated(manifest: Manifest) -> bool:
    recipe = recipe_of(manifest)
    return recipe.calibrated or (recipe.may_calibrate and bool(manifest.calibration.path))


def is_lossy(manifest: Manifest) -> bool:
    is_approximate = manifest.precision != "fp32" or manifest.optimization == "O3"
    return is_approximate or recipe_of(manifest).lossy


class _Broken(Backend):
    session = ""
    libraries = ()

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def plan(self, request: Request) -> Step:
        raise UnsupportedError(self.reason)
