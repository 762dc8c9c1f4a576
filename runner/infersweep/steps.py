"""A step builds an artifact: a folder of files, cached under a hash of all its inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, cast

from infersweep.base.digests import digest, digest_package, library_version
from infersweep.manifest import Record
from infersweep.workers.pool import Call, Import

P = ParamSpec("P")
Curves = dict[str, list[tuple[int, float]]]


def package_of(name: str) -> str:
    """The top-level package of `module:name`."""
    return name.partition(":")[0].partition(".")[0]


def install_advice(libraries: Sequence[str], extra: str | None) -> str:
    what = f"'infersweep[{extra}]'" if extra else " ".join(libraries)
    return f"Install it with: pip install {what}"


class Facts(Record):
    """What a step reports about its artifact. It ends up in the job's result."""

    metrics: dict[str, float] = {}
    curves: Curves = {}
    notes: tuple[str, ...] = ()
    """Sentences for the closing summary."""
    risk: str = ""
    """The likely cause, should the variant lose accuracy."""
    cpu_needs: tuple[str, ...] = ()
    """The instruction sets that it needs to run correctly, as in `avx512_vnni or avx_vnni`."""
    chosen: dict[str, Any] = {}
    """The manifest keys that rebuild a search's winner without the search."""
    reports: tuple[str, ...] = ()
    """Files that the model does not need to run, and so are no part of its size."""

    def then(self, later: Self) -> "Facts":
        return Facts(
            metrics=self.metrics | later.metrics,
            curves=self.curves | later.curves,
            notes=tuple(dict.fromkeys(self.notes + later.notes)),
            risk=later.risk or self.risk,
            cpu_needs=tuple(dict.fromkeys(self.cpu_needs + later.cpu_needs)),
            chosen=self.chosen | later.chosen,
            reports=later.reports,
        )


StepFunction = Callable[Concatenate[Path, P], Facts]


@dataclass(frozen=True)
class Step:
    function: str
    """`module:name`, called in a worker as `function(out_folder, **arguments) -> Facts | None`."""
    arguments: Mapping[str, Any]
    """A Step among these is built first, and the function gets its artifact's folder."""
    worker: str
    """Steps of one worker share their imports. Libraries that clash need different workers."""
    libraries: tuple[str, ...] = ()
    """The distributions that it needs; their versions are part of the key."""
    extra: str | None = None
    """The extra of infersweep that installs them."""
    code: tuple[str, ...] = ()
    """Other packages that its function calls. Their source code is part of the cache key."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """More arguments, which cannot change the artifact and so are no part of the key."""
    search: bool = False
    """A search times candidates: it has the machine alone, and no time limit."""
    alone: bool = False
    """Whether all other work of infersweep on this machine must wait for it."""
    measures: bool = False
    """Whether its time or memory is reported, so that it must run with the usual allocator."""
    imports: Sequence[Import] = ()

    @staticmethod
    def of(worker: str, function: StepFunction[P], /, *given: P.args, **named: P.kwargs) -> "Step":
        """Makes a step whose arguments mypy checks, for a function that the parent may import."""
        call = Call.of(worker, function, Path(), *given, **named)
        arguments = {name: value for name, value in call.arguments.items() if name != "out"}
        return Step(call.function, arguments, worker, ("numpy",))

    @property
    def folder(self) -> Path:
        """Stands for its artifact's folder, among the arguments of `Step.of`."""
        return cast(Path, self)

    @cached_property
    def digest(self) -> str:
        code = [digest_package(package_of(name)) for name in (self.function, *self.code)]
        versions = {name: library_version(name) for name in self.libraries}
        return digest([self.function, dict(self.arguments), versions, code])

    @property
    def inputs(self) -> dict[str, "Step"]:
        return {key: value for key, value in self.arguments.items() if isinstance(value, Step)}

    def chain(self) -> Iterator["Step"]:
        for step in self.inputs.values():
            yield from step.chain()
        yield self


@dataclass(frozen=True)
class Artifact:
    folder: Path
    facts: Facts
    seconds: float
    """What the step and those before it took when they ran, even if they were cached since."""
    hashes: Mapping[str, str]
    """The SHA-256 of each file, by its path in the folder."""

    @property
    def size_bytes(self) -> int:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files if path.name not in self.facts.reports)
