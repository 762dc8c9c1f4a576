"""Turns manifests into jobs: checks every input, drops repeats, and adds the baselines."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from infersweep.backend import Backend, Request, find_backend, installed_backends
from infersweep.calibration import calibration_step
from infersweep.contenders import contenders, shorter_lengths
from infersweep.digests import digest, digest_files
from infersweep.errors import InputError
from infersweep.gpu import gpu_for
from infersweep.machine import choose_cores, this_cpu
from infersweep.manifest import (
    MAX_JOBS,
    PLACES,
    BackendChoice,
    Data,
    Dataset,
    Manifest,
    Quantization,
    Tuning,
    validate,
)
from infersweep.naming import job_names
from infersweep.result import Cohort
from infersweep.serving.tensors import Shapes, format_shapes
from infersweep.shapes import OPEN, parse_shapes, unmarked_dims
from infersweep.source import model_name, resolve_source
from infersweep.tasks import task_for
from infersweep.tasks.base import Examples, Task

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    identity: str
    """A hash of all that decides its result."""
    request: Request
    examples: Examples | None
    cohort: Cohort
    baseline: str
    """The name of its cohort's baseline job."""
    requested_by: set[int]
    """The numbers of the manifests that asked for it. None did, for an added baseline."""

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
    def fixed_gears(self) -> tuple[Shapes, ...]:
        """None if its artifact has the source's dynamic axes."""
        return self.request.gears if self.backend.fixes_shapes else ()

    @property
    def timed_shapes(self) -> tuple[Shapes, ...]:
        """A pipeline picks the smallest gear that holds a row."""
        return self.request.gears if self.cohort.scope == "pipeline" else (self.request.shapes,)

    @property
    def folder(self) -> Path:
        return self.manifest.output_dir / self.name


def plan(manifests: Sequence[Manifest], searched_keys: Collection[str] = ()) -> list[Job]:
    """Each baseline comes before the jobs that it serves."""
    for place in PLACES:
        if any(getattr(manifest, place) != getattr(manifests[0], place) for manifest in manifests):
            raise InputError(f"A sweep has one {place}; it cannot sweep over several.")
    inputs = _Inputs()
    unique: dict[str, Request] = {}
    baseline_of: dict[str, str] = {}
    requested_by: dict[str, set[int]] = defaultdict(set)
    for number, given in enumerate(manifests):
        manifest = _completed(given)
        for request in _requests(manifest, inputs.task(manifest)):
            members = [
                _settled(replace(request, manifest=m)) for m in _with_peers(request.manifest)
            ]
            keys = [digest(m.manifest.model_dump(mode="json", exclude=PLACES)) for m in members]
            unique |= zip(keys, members, strict=True)
            baseline_of |= dict.fromkeys(keys, keys[0])
            requested_by[keys[-1]].add(number)
            if len(requested_by) > MAX_JOBS:
                raise InputError(
                    f"With its gears, the sweep has over {MAX_JOBS:,} jobs, the limit."
                )
    named = job_names([request.manifest for request in unique.values()], searched_keys)
    names = dict(zip(unique, named, strict=True))
    return [
        _job(names[key], key, request, inputs, names[baseline_of[key]], requested_by[key])
        for key, request in unique.items()
    ]


def _completed(manifest: Manifest) -> Manifest:
    """One backend's file may give the shapes for all the backends of a sweep."""
    for backend in installed_backends().values():
        if manifest.backend.options.keys() & backend.options.model_fields.keys():
            manifest = backend.complete(manifest)
    return manifest


def _with_peers(manifest: Manifest) -> list[Manifest]:
    """Its baseline first, and itself last."""
    baseline, backend = manifest.plain(manifest.baseline or ""), find_backend(manifest.backend.name)
    if backend.environment and manifest.baseline == manifest.backend.name:  # ours cannot run it
        baseline = baseline.replace(
            backend=baseline.backend.replace(python=manifest.backend.python)
        )
    offers = {*backend.offers("optimization"), *backend.offers("quantization")}
    is_search = (manifest.quantization.name, manifest.optimization) == ("auto", "none")
    if is_search and {"auto", "exact"} <= offers:  # int8 must not get the credit for the rewrites
        manifest = manifest.replace(optimization="exact")
        return [baseline, manifest.replace(quantization=Quantization()), manifest]
    return [baseline, manifest]


class _Inputs:
    """Reads each model and data set once."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def task(self, manifest: Manifest) -> Task:
        model, dataset = manifest.model, manifest.dataset
        source = self._once(lambda: resolve_source(model), model)
        trains = manifest.measure.scope == "training_step"
        return self._once(lambda: task_for(source, model, dataset, trains), model, dataset, trains)

    def examples(self, manifest: Manifest, dataset: Dataset) -> Examples | None:
        task = self.task(manifest)
        is_scored = dataset.path and not task.trains
        return self._once(lambda: task.read(dataset), task, dataset) if is_scored else None

    def _once(self, make: Callable[[], T], *key: object) -> T:
        if (name := digest(key)) not in self._known:
            self._known[name] = make()
        value: T = self._known[name]
        return value


def _requests(manifest: Manifest, task: Task) -> Iterator[Request]:
    """One for each gear, and for each contender."""
    is_pipeline, requested = (
        manifest.measure.scope == "pipeline",
        parse_shapes(manifest.input_shape),
    )
    if is_pipeline:
        task.require_pipeline()
    timed = gears = task.gears(requested, manifest.dynamic_dims)
    if manifest.dynamic_dims and any(OPEN in shape for shape in requested.values()):
        manifest = manifest.replace(dynamic_dims=unmarked_dims(task.inputs, gears))
    if manifest.contenders and is_pipeline and task.pads_rows and not manifest.dynamic_dims:
        manifest = manifest.replace(dynamic_dims=shorter_lengths(task, timed[0]))
        gears = task.gears(requested, manifest.dynamic_dims)
    cores = choose_cores(manifest.measure.threads)
    for shapes in timed:
        own = manifest.replace(
            input_shape=format_shapes(shapes),
            baseline=manifest.baseline or _usual_baseline(manifest, task),
            measure=manifest.measure.replace(threads=len(cores)),
        )
        for variant in contenders(own, task) if own.contenders else [own]:
            yield Request(variant, task, shapes, tuple(gears), None, this_cpu(), cores, Path())


def _usual_baseline(manifest: Manifest, task: Task) -> str:
    """The source's own backend, or on a device that it lacks, the first that has it."""
    reference = manifest.reference[task.source.kind]
    able = (
        name
        for name in (reference, *installed_backends())
        if manifest.device in find_backend(name).offers("device")
    )
    return next(able, reference)


def _settled(request: Request) -> Request:
    """Drops what has no effect, so that equal jobs compare equal."""
    manifest = request.manifest
    backend, options = find_backend(manifest.backend.name), manifest.backend.options
    own = {key: value for key, value in options.items() if key in backend.options.model_fields}
    validate(backend.options, own, prefix="backend.")
    quantization = manifest.quantization
    manifest = manifest.replace(
        backend=BackendChoice(
            name=manifest.backend.name, python=manifest.backend.python, **options
        ),
        quantization=quantization if quantization.name != "none" else Quantization(),
        calibration=manifest.calibration if quantization.calibrated else Data(),
        tuning=manifest.tuning if backend.tunes and manifest.tuning.wanted else Tuning(),
        dynamic_dims=manifest.dynamic_dims if backend.fixes_shapes else None,
    )
    gears = request.gears if backend.fixes_shapes else (request.shapes,)
    return replace(request, manifest=manifest, gears=gears)


def _job(
    name: str, key: str, request: Request, inputs: _Inputs, baseline: str, requested_by: set[int]
) -> Job:
    manifest, task = request.manifest, request.task
    examples, held_out = inputs.examples(manifest, manifest.dataset), None
    request = replace(request, folder=manifest.output_dir / name / "convert")
    if manifest.quantization.calibrated:
        try:
            held_out = inputs.examples(manifest, _calibration_data(manifest))
        except InputError as error:
            raise InputError(
                re.sub(r"dataset\.(?=path|input)", "calibration.", str(error))
            ) from None
        request = replace(request, calibration=calibration_step(request, held_out, examples))
    dataset, gpu = manifest.dataset, gpu_for(manifest)
    part = f"[:{dataset.limit}]" if dataset.seed is None else f"[{dataset.limit} at random]"
    cohort = Cohort(
        model=model_name(manifest.model),
        input_shape=str(manifest.input_shape),
        device=manifest.device,
        threads=len(request.cores),
        scope=manifest.measure.scope,
        dataset=Path(dataset.path).name + (part if dataset.limit else "") if dataset.path else "",
        cpu=request.cpu.name + (f" with {gpu.name}" if gpu else ""),
    )
    records = manifest.tuning.records and _content(manifest.tuning.records)
    versions = request.backend.versions(manifest)
    identity = digest([key, task, examples, held_out, request.cpu, gpu, records, versions])
    return Job(name, identity, request, examples, cohort, baseline, requested_by)


def _calibration_data(manifest: Manifest) -> Dataset:
    given = manifest.calibration
    columns = given.input_columns or manifest.dataset.input_columns
    keys = {"input_columns": columns, "split": given.split or "train", "label_column": "none"}
    return Dataset.model_validate(given.model_dump() | keys)


def _content(path: Path) -> str:
    try:
        return digest_files([path])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
