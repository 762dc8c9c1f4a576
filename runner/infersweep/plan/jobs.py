"""Turns manifests into jobs for this machine, and checks every input."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from infersweep.backend import Backend, Request
from infersweep.base.digests import digest, digest_files, digest_package, library_version
from infersweep.base.gpu import gpu_for
from infersweep.base.hardware import choose_cores, this_cpu
from infersweep.errors import InputError, JobError
from infersweep.manifest import Manifest
from infersweep.model.source import model_name
from infersweep.plan.calibration import calibration_step
from infersweep.plan.catalog import Inputs
from infersweep.plan.expansion import Order, orders, settings_digest
from infersweep.plan.naming import Searched
from infersweep.results.records import Cohort
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step, package_of
from infersweep.tasks.base import Examples, Task


@dataclass(frozen=True, eq=False)
class Job:
    order: Order
    identity: str
    """A hash of all that decides its result."""
    sources: str
    """A hash of its model, data and records, which is the same on any machine."""
    request: Request
    examples: Examples | None
    cohort: Cohort
    host: str = ""
    """Its machine's name, if its sweep runs on several."""

    @property
    def name(self) -> str:
        return self.order.name

    @property
    def baseline(self) -> str:
        return self.order.baseline

    @property
    def manifest(self) -> Manifest:
        return self.request.manifest

    @property
    def task(self) -> Task:
        return self.request.task

    @property
    def backend(self) -> Backend:
        return self.request.backend

    @property
    def lossy(self) -> bool:
        """Runtimes round a file that is already int8 or fp16 in their own ways."""
        manifest, header = self.manifest, self.request.source.header
        is_plain = (
            manifest == manifest.plain(manifest.reference["onnx"]) and manifest.device == "cpu"
        )
        return manifest.lossy or bool(header and header.reduced_precision and not is_plain)

    @property
    def fixed_gears(self) -> tuple[Shapes, ...]:
        """None if its artifact has the source's dynamic axes."""
        return self.request.gears if self.backend.fixes_shapes else ()

    @property
    def timed_shapes(self) -> tuple[Shapes, ...]:
        """A pipeline picks the smallest gear that holds a row."""
        return self.request.gears if self.cohort.scope == "pipeline" else (self.request.shapes,)

    @property
    def folder(self) -> Path:
        return self.request.folder.parent


def plan(
    manifests: Sequence[Manifest], searched: Searched | None = None, elsewhere: bool = False
) -> list[Job]:
    """Jobs that are to run `elsewhere` owe nothing to this machine's hardware."""
    inputs = Inputs()
    manifests = manifests if elsewhere else list(map(_with_threads, manifests))
    return [
        job_for(order, inputs, order.manifest.output_dir / order.name, elsewhere)
        for order in orders(manifests, inputs, searched or {}, None if elsewhere else this_cpu())
    ]


def job_for(order: Order, inputs: Inputs, folder: Path, elsewhere: bool = False) -> Job:
    manifest = order.manifest if elsewhere else _with_threads(order.manifest)
    cores = () if elsewhere else choose_cores(manifest.measure.threads)
    task, examples, held_out = inputs.task(manifest), inputs.scored(manifest, order.shapes), None
    request = Request(
        manifest, task, order.shapes, order.gears, None, this_cpu(), cores, folder / "convert"
    )
    if manifest.quantization.calibrated:
        held_out = inputs.held_out(manifest, order.shapes)
        request = replace(request, calibration=calibration_step(request, held_out, examples))
    hardware = [] if elsewhere else [one for one in (request.cpu, gpu_for(manifest)) if one]
    dataset = manifest.dataset
    part = f"[:{dataset.limit}]" if dataset.seed is None else f"[{dataset.limit} at random]"
    cohort = Cohort(
        model=model_name(manifest.model),
        input_shape=str(manifest.input_shape),
        device=manifest.device,
        threads=manifest.measure.threads or 0,
        scope=manifest.measure.scope,
        dataset=order.dataset + (part if dataset.limit and dataset.path else ""),
        cpu=" with ".join(device.name for device in hardware),
    )
    records = manifest.tuning.records and _content(manifest.tuning.records)
    versions = request.backend.versions(manifest)
    sources = digest([task, examples, held_out, records])
    identity = digest([settings_digest(manifest), sources, hardware, versions, _code(request)])
    return Job(order, identity, sources, request, examples, cohort)


def _code(request: Request) -> object:
    """The source of the packages, and the versions of the libraries, that make its result."""
    steps: list[Step] = []
    with suppress(JobError):
        steps += request.backend.plan(request).chain()
    names = {"infersweep", type(request.backend).__module__}
    names.update(name for step in steps for name in (step.function, *step.code))
    libraries = {*request.task.libraries, *(name for step in steps for name in step.libraries)}
    versions = {name: library_version(name) for name in libraries}
    return sorted({digest_package(package_of(name)) for name in names}), versions


def _with_threads(manifest: Manifest) -> Manifest:
    threads = len(choose_cores(manifest.measure.threads))
    return manifest.replace(measure=manifest.measure.replace(threads=threads))


def _content(path: Path) -> str:
    try:
        return digest_files([path])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
