"""A step makes an artifact: a folder of files, known by everything that went into it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, cast

from infersweep.base.digests import digest, digest_package, library_version
from infersweep.manifest import Record
from infersweep.workers.pool import Import

P = ParamSpec("P")


def package_of(name: str) -> str:
    """The top-level package of `module:name`."""
    return name.partition(":")[0].partition(".")[0]


def install_advice(libraries: Sequence[str], extra: str | None) -> str:
    return "Install it with: pip install " + (
        f"'infersweep[{extra}]'" if extra else " ".join(libraries)
    )


class Facts(Record):
    """What a step reports about its artifact. It ends up in the job's result."""

    metrics: dict[str, float] = {}
    curves: dict[str, list[tuple[int, float]]] = {}
    notes: tuple[str, ...] = ()
    """Sentences for the closing summary."""
    risk: str = ""
    """The likely cause, should the variant lose accuracy."""
    cpu_needs: tuple[str, ...] = ()
    """What its code or its accuracy needs of a CPU, as `serving.host.require_cpu` reads it."""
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
    """What it calls outside its own package. Those packages' source is part of the key."""
    context: Mapping[str, Any] = field(default_factory=dict)
    """More arguments, which cannot change the artifact and so are no part of the key."""
    search: bool = False
    """A search times candidates: it has the machine alone, and no time limit."""
    alone: bool = False
    """Nothing else of ours may run meanwhile."""
    measures: bool = False
    """Its time or memory is a result."""
    imports: Sequence[Import] = ()

    @staticmethod
    def of(
        worker: str,
        function: Callable[Concatenate[Path, P], Facts],
        /,
        *_: P.args,
        **given: P.kwargs,
    ) -> "Step":
        """A step whose keyword arguments mypy checks, if the parent can import its function."""
        return Step(f"{function.__module__}:{function.__name__}", given, worker, ("numpy",))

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
    """Of each file, by its path in the folder."""

    @property
    def size_bytes(self) -> int:
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return sum(path.stat().st_size for path in files if path.name not in self.facts.reports)
