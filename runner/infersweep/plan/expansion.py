"""Expands manifests into jobs: one for each gear and contender, and their baselines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from infersweep.backend import find_backend, installed_backends, is_calibrated, recipe_of
from infersweep.base.hardware import Cpu, this_cpu
from infersweep.bench.scopes import scope_of
from infersweep.errors import InputError, listing
from infersweep.manifest import (
    MAX_JOBS,
    OPEN,
    PLACES,
    BackendChoice,
    Data,
    Manifest,
    Quantization,
    Tuning,
)
from infersweep.model.shapes import unmarked_dims
from infersweep.plan.catalog import Catalog
from infersweep.plan.contenders import contenders
from infersweep.plan.jobs import Job, with_threads
from infersweep.plan.naming import Searched, job_names, short_names, with_distinct_models
from infersweep.serving.tensors import Shapes, format_shapes
from infersweep.tasks.base import Task


def plan(
    manifests: Sequence[Manifest], searched: Searched | None = None, elsewhere: bool = False
) -> list[Job]:
    """Checks every input. Each baseline comes before the jobs that it serves.

    With `elsewhere`, the jobs go to a cluster, so this machine's CPU and threads are ignored.
    """
    searched, catalog, cpu = searched or {}, Catalog(), None if elsewhere else this_cpu()
    manifests = manifests if elsewhere else list(map(with_threads, manifests))
    for place in PLACES:
        if any(getattr(manifest, place) != getattr(manifests[0], place) for manifest in manifests):
            raise InputError(f"A sweep has one {place}; it cannot sweep over several.")
    unique: dict[str, tuple[Manifest, Shapes, tuple[Shapes, ...]]] = {}
    baseline_of: dict[str, str] = {}
    requested_by: dict[str, set[int]] = defaultdict(set)
    for number, manifest in enumerate(map(_completed, with_distinct_models(manifests, searched))):
        task, requested = catalog.task(manifest), catalog.requested_shapes(manifest)
        for variant, shapes, gears in _variants(manifest, task, requested, cpu):
            members = [_settled(member, task) for member in _with_peers(variant)]
            keys = [member.settings_digest for member in members]
            for key, member in zip(keys, members, strict=True):
                unique[key] = member, shapes, gears if member.dynamic_dims else (shapes,)
            baseline_of |= dict.fromkeys(keys, keys[0])
            requested_by[keys[-1]].add(number)
            if len(requested_by) > MAX_JOBS:
                raise InputError(f"With its gears, the sweep has over {MAX_JOBS:,} jobs. Split it.")
    named = job_names([manifest for manifest, _, _ in unique.values()], searched)
    names = dict(zip(unique, named, strict=True))
    data = short_names("dataset.path", (m.dataset.path or "" for m in manifests), searched)
    jobs = []
    for key, (manifest, shapes, gears) in unique.items():
        name, dataset = names[key], data[manifest.dataset.path or ""]
        asked = name, names[baseline_of[key]], requested_by[key], manifest, shapes, gears, dataset
        jobs.append(Job(*asked, manifest.output_dir / name, catalog, elsewhere).checked())
    return jobs


def _completed(manifest: Manifest) -> Manifest:
    """Lets backends fill in keys from their own config files, as Ascend's gives the shapes."""
    for backend in installed_backends().values():
        if manifest.backend.options.keys() & backend.options.model_fields.keys():
            manifest = backend.complete(manifest)
    return manifest


def _variants(
    manifest: Manifest, task: Task, requested: Shapes, cpu: Cpu | None
) -> Iterator[tuple[Manifest, Shapes, tuple[Shapes, ...]]]:
    """Gives a manifest for each gear and contender, with its own shapes and all the gears."""
    timed = gears = task.gears(requested, manifest.dynamic_dims)
    if manifest.dynamic_dims and any(OPEN in shape for shape in requested.values()):
        manifest = manifest.replace(dynamic_dims=unmarked_dims(task.inputs, gears))
    if manifest.contenders and not manifest.dynamic_dims:
        manifest = manifest.replace(dynamic_dims=scope_of(manifest).contender_dims(task, timed[0]))
        gears = task.gears(requested, manifest.dynamic_dims)
    usual = _usual_baseline(manifest, task)  # it also refuses an unknown device
    manifest = manifest.replace(baseline=manifest.baseline or usual)
    for shapes in timed:
        own = manifest.replace(input_shape=format_shapes(shapes))
        for variant in contenders(own, task, cpu) if own.contenders else [own]:
            yield variant, shapes, tuple(gears)


def _usual_baseline(manifest: Manifest, task: Task) -> str:
    """The source's reference backend. If that lacks the device, the first backend that has it."""
    reference = manifest.reference[task.source.kind]
    devices = {n: find_backend(n).offers("device") for n in (reference, *installed_backends())}
    if able := [name for name, own in devices.items() if manifest.device in own]:
        return able[0]
    known = listing(sorted({device for own in devices.values() for device in own}))
    raise InputError(f"No backend has device={manifest.device}; choose from: {known}.")


def _with_peers(manifest: Manifest) -> list[Manifest]:
    """The jobs that a manifest needs: its baseline first, and itself last."""
    choice, baseline = manifest.backend, manifest.plain(manifest.baseline or "")
    backend = find_backend(choice.name)
    if backend.environment and manifest.baseline == choice.name:  # our interpreter cannot run it
        baseline = baseline.replace(backend=baseline.backend.replace(python=choice.python))
    rewrites = recipe_of(manifest).starts_from
    # The rewrites get a job of their own, so that int8 does not get the credit for them.
    if manifest.optimization == "none" != rewrites and rewrites in backend.offers("optimization"):
        manifest = manifest.replace(optimization=rewrites)
        return [baseline, manifest.replace(quantization=Quantization()), manifest]
    return [baseline, manifest]


def _settled(manifest: Manifest, task: Task) -> Manifest:
    """Drops what has no effect, so that equal jobs compare equal."""
    choice, quantization = manifest.backend, manifest.quantization
    backend = find_backend(choice.name)
    choice.options_as(backend.options)
    return manifest.replace(
        backend=BackendChoice(name=choice.name, python=choice.python, **choice.options),
        exporter=manifest.exporter if backend.exports(task.source) else "torch",
        quantization=quantization if quantization.name != "none" else Quantization(),
        calibration=manifest.calibration if is_calibrated(manifest) else Data(),
        tuning=manifest.tuning if backend.tunes and manifest.tuning.wanted else Tuning(),
        dynamic_dims=manifest.dynamic_dims if backend.fixes_shapes else None,
    )
