"""Turns manifests into jobs: checks every input, drops repeats, and adds the baselines."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from infersweep.backend import Backend, Request, find_backend
from infersweep.digests import digest, digest_files
from infersweep.errors import InputError
from infersweep.machine import choose_cores, this_cpu
from infersweep.manifest import Dataset, Manifest, Model, Quantization, Tuning, flatten, validate
from infersweep.result import Cohort
from infersweep.shapes import format_shapes, parse_shapes
from infersweep.source import model_name, resolve_source
from infersweep.tasks import task_for
from infersweep.tasks.base import Examples, Task

_PLACES = {"output_dir", "cache_dir", "mlflow"}
"""Where things are kept: one choice for a sweep, and no part of what a job is."""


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
    requested: bool

    @property
    def manifest(self) -> Manifest:
        return self.request.manifest

    @property
    def task(self) -> Task:
        return self.request.task

    @property
    def backend(self) -> Backend:
        return find_backend(self.manifest.backend.name)

    @property
    def folder(self) -> Path:
        return self.manifest.output_dir / self.name


def plan(manifests: Sequence[Manifest]) -> list[Job]:
    """Each baseline comes before the jobs that it serves."""
    for key in _PLACES:
        if any(getattr(manifest, key) != getattr(manifests[0], key) for manifest in manifests):
            raise InputError(f"A sweep has one {key}; it cannot sweep over several.")

    @cache
    def load(model: Model) -> Task:
        return task_for(resolve_source(model))

    examples: dict[str, Examples] = {}
    unique: dict[str, Manifest] = {}
    baseline_of: dict[str, str] = {}
    requested = set()
    for written in manifests:
        manifest = _settled(written, task := load(written.model))
        if manifest.dataset.path and (data := _data_key(manifest)) not in examples:
            examples[data] = task.read(manifest.dataset)
        baseline = manifest.plain(manifest.baseline or "")
        for member in (baseline, manifest):
            unique[_key(member)] = member
            baseline_of[_key(member)] = _key(baseline)
        requested.add(_key(manifest))

    names = dict(zip(unique, _names(list(unique.values())), strict=True))
    jobs = []
    for key, manifest in unique.items():
        task, data_set = load(manifest.model), examples.get(_data_key(manifest))
        shapes = task.shapes(parse_shapes(manifest.input_shape))
        cores, cpu = choose_cores(manifest.measure.threads), this_cpu()
        shown_at = manifest.output_dir / names[key] / "convert"
        request = Request(manifest, task, shapes, cpu, cores, shown_at)
        cohort = Cohort(
            model=model_name(manifest.model),
            input_shape=str(manifest.input_shape),
            device=manifest.device,
            threads=len(cores),
            scope=manifest.measure.scope,
            dataset=_dataset_name(manifest.dataset),
            cpu=cpu.name,
        )
        records = manifest.tuning.records
        identity = digest([key, task, data_set, cpu, records and _content(records)])
        baseline_name = names[baseline_of[key]]
        jobs.append(
            Job(
                names[key],
                identity,
                request,
                data_set,
                cohort,
                baseline_name,
                key in requested,
            )
        )
    return jobs


def _settled(manifest: Manifest, task: Task) -> Manifest:
    """Fills in the defaults and drops what has no effect, so that equal jobs compare equal."""
    backend = find_backend(manifest.backend.name)
    options = {
        k: v for k, v in manifest.backend.options.items() if k in backend.options.model_fields
    }
    validate(backend.options, options, prefix="backend.")
    baseline = manifest.baseline or manifest.reference[task.source.kind]
    find_backend(baseline)
    quantized = manifest.quantization.name != "none"
    return manifest.replace(
        backend=type(manifest.backend)(name=manifest.backend.name, **manifest.backend.options),
        baseline=baseline,
        input_shape=format_shapes(task.shapes(parse_shapes(manifest.input_shape))),
        quantization=manifest.quantization if quantized else Quantization(),
        tuning=manifest.tuning if backend.tunes and manifest.tuning.wanted else Tuning(),
        measure=manifest.measure.replace(threads=len(choose_cores(manifest.measure.threads))),
    )


def _content(path: Path) -> str:
    try:
        return digest_files([path])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _key(manifest: Manifest) -> str:
    return digest(manifest.model_dump(mode="json", exclude=_PLACES))


def _data_key(manifest: Manifest) -> str:
    return digest([manifest.model, manifest.dataset])


def _dataset_name(dataset: Dataset) -> str:
    limit = f"[:{dataset.limit}]" if dataset.limit else ""
    return f"{dataset.path.name}{limit}" if dataset.path else ""


def _names(manifests: Sequence[Manifest]) -> list[str]:
    """The variant, then whatever else tells a job from the others in this sweep."""
    settings = [dict(flatten(m.model_dump(mode="json", exclude=_PLACES))) for m in manifests]
    for manifest, values in zip(manifests, settings, strict=True):
        unsaid = ("model.",) if manifest.tuning.wanted else ("model.", "tuning.")
        for key in [key for key in values if key.startswith(unsaid)]:
            del values[key]
        values["model"] = model_name(manifest.model)
    bare = ("backend.name", "optimization", "quantization.name", "precision")
    shown = {(key, str(value)) for values in settings for key, value in values.items()}
    variety = Counter(key for key, _ in shown)
    names: list[str] = []
    uses: Counter[str] = Counter()
    for values in settings:
        parts = [values[key] for key in bare if values[key] not in ("none", "fp32")]
        for key, value in values.items():
            is_option = key.startswith(("backend.", "tuning.trials"))
            if key not in (*bare, "baseline") and (variety[key] > 1 or is_option):
                label = "" if key in ("model", "input_shape") else key.rpartition(".")[2] + "_"
                parts.append(label.removeprefix("path_") + Path(str(value)).name)
        name = re.sub(r"[^\w.-]+", "_", "-".join(parts)).encode()[:200].decode(errors="ignore")
        uses[name] += 1
        names.append(name if uses[name] == 1 else f"{name}~{uses[name]}")
    return names
