"""A job: one variant of one model, at one shape."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from infersweep.backend import Backend, Request, is_calibrated, is_lossy
from infersweep.base.digests import digest, digest_files, digest_package, library_version
from infersweep.base.gpu import Gpu
from infersweep.base.hardware import Cpu, choose_cores
from infersweep.bench.scopes import scope_of
from infersweep.bench.scopes.model import Scope
from infersweep.errors import InputError, JobError
from infersweep.manifest import Manifest
from infersweep.model.source import model_name
from infersweep.plan.calibration import calibration_step
from infersweep.plan.catalog import Catalog
from infersweep.results.records import Cohort
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step, package_of
from infersweep.tasks.base import Examples, Task


@dataclass(frozen=True, eq=False)
class Job:
    """The fields hold on any machine, so it can go to a node. Properties are computed there."""

    name: str
    baseline: str
    """The name of its cohort's baseline job."""
    requested_by: set[int]
    """The numbers of the manifests that asked for it. An added baseline has none."""
    manifest: Manifest
    shapes: Shapes
    gears: tuple[Shapes, ...]
    dataset: str
    """What results call its data."""
    folder: Path
    catalog: Catalog
    elsewhere: bool = False
    """Whether it still has to go to a cluster's node, whose CPU and threads are not yet known."""
    host: str = ""
    """Its machine's name, if its sweep runs on several."""

    def checked(self) -> Self:
        """Reads all its inputs now, so that a bad one is refused before any work starts."""
        _ = self.identity
        return self

    @cached_property
    def task(self) -> Task:
        return self.catalog.task(self.manifest)

    @cached_property
    def examples(self) -> Examples | None:
        return self.catalog.scored(self.manifest, self.shapes)

    @cached_property
    def request(self) -> Request:
        manifest, folder = self.manifest, self.folder / "convert"
        cores = () if self.elsewhere else choose_cores(manifest.measure.threads)
        request = Request(manifest, self.task, self.shapes, self.gears, None, cores, folder)
        if not is_calibrated(manifest):
            return request
        held_out = self.catalog.held_out(manifest, self.shapes)
        return replace(request, calibration=calibration_step(request, held_out, self.examples))

    @cached_property
    def sources(self) -> str:
        """A hash of its model, data and tuning records, which is the same on any machine."""
        path = self.manifest.tuning.records
        try:
            records = path and digest_files([path])
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        held_out = self.request.calibration and self.catalog.held_out(self.manifest, self.shapes)
        return digest([self.task, self.examples, held_out, records])

    @cached_property
    def identity(self) -> str:
        """A hash of all that decides its result."""
        machine = self._hardware, self.request.target.versions
        return digest([self.manifest.settings_digest, self.sources, *machine, _code(self.request)])

    @cached_property
    def cohort(self) -> Cohort:
        manifest, dataset = self.manifest, self.manifest.dataset
        part = f"[:{dataset.limit}]" if dataset.seed is None else f"[{dataset.limit} at random]"
        return Cohort(
            model=model_name(manifest.model),
            input_shape=str(manifest.input_shape),
            device=manifest.device,
            threads=manifest.measure.threads or 0,
            scope=manifest.measure.scope,
            dataset=self.dataset + (part if dataset.limit and dataset.path else ""),
            cpu=" with ".join(device.name for device in self._hardware),
        )

    @property
    def _hardware(self) -> list[Cpu | Gpu]:
        target = self.request.target
        return [] if self.elsewhere else [one for one in (target.cpu, target.gpu) if one]

    @property
    def backend(self) -> Backend:
        return self.request.backend

    @property
    def scope(self) -> Scope:
        return scope_of(self.manifest)

    @property
    def lossy(self) -> bool:
        """Whether it may change answers. Any variant of a file that is already int8 or fp16 may."""
        manifest, header = self.manifest, self.request.source.header
        is_plain = manifest == manifest.plain(manifest.reference["onnx"]).replace(device="cpu")
        return is_lossy(manifest) or bool(header and header.reduced_precision and not is_plain)

    @property
    def fixed_gears(self) -> tuple[Shapes, ...]:
        """The only shapes that its artifact takes. Empty if it keeps the source's dynamic axes."""
        return self.gears if self.backend.fixes_shapes else ()

    @property
    def timed_shapes(self) -> Sequence[Shapes]:
        return self.scope.timed_shapes(self.shapes, self.gears)


def _code(request: Request) -> object:
    """The source code of the packages, and the versions of the libraries, that make its result."""
    steps: list[Step] = []
    with suppress(JobError):
        steps += request.backend.plan(request).chain()
    names = {"infersweep", type(request.backend).__module__}
    names.update(name for step in steps for name in (step.function, *step.code))
    libraries = {*request.task.libraries, *(name for step in steps for name in step.libraries)}
    versions = {name: library_version(name) for name in libraries}
    return sorted({digest_package(package_of(name)) for name in names}), versions


def with_threads(manifest: Manifest) -> Manifest:
    threads = len(choose_cores(manifest.measure.threads))
    return manifest.replace(measure=manifest.measure.replace(threads=threads))
