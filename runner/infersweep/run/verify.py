"""Checks an artifact's outputs against the source's, on generated inputs and on the user's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from infersweep.backend import Request
from infersweep.cache import is_built
from infersweep.errors import InputError, JobError, MismatchError, UnsupportedError
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import plan_build
from infersweep.run.executor import Executor, probe_step, scoring_step
from infersweep.serving.tensors import Shapes, format_shapes
from infersweep.steps import Facts, Step


@dataclass(frozen=True)
class Checked:
    """What the check of one shape found."""

    facts: Facts
    error: JobError | None


def run_source(executor: Executor) -> None:
    """Raises InputError if the source cannot run at the job's shape: nothing could be checked."""
    job = executor.job
    try:
        probe = _source_probe(job, job.request.shapes)
        # A checkpoint is being exported meanwhile, and its spinning threads would slow both.
        is_exported = job.request.source.kind == "checkpoint"
        executor.build(replace(probe, alone=is_exported), "running source")
    except (JobError, OSError) as error:
        name = job.manifest.reference[job.request.source.kind]
        cause = f"{job.cohort.model} does not run on {name} at input_shape {job.cohort.input_shape}"
        raise InputError(f"{cause}: {error}") from None


def check_shapes(executor: Executor, built: Step) -> Iterator[tuple[str, Checked]]:
    """Checks every shape that the artifact serves, since whoever loads it gets them all."""
    job = executor.job

    def check(shapes: Shapes, brief: bool = False) -> tuple[str, Checked]:
        ours, exact = (
            probe_step(job.request, built, shapes, brief),
            _source_probe(job, shapes, brief),
        )
        facts = executor.build(ours, "checking").facts
        distances, error = _compare(executor, ours, exact)
        return format_shapes(shapes), Checked(facts.then(Facts(metrics=distances)), error)

    yield from map(check, job.request.gears)
    longest = job.task.longest_checked(job.request.shapes)
    if longest and not (job.fixed_gears or job.lossy or _is_source(job, built)):
        try:
            executor.build(_source_probe(job, longest, brief=True), "running source")
        except JobError:  # it has no answer at that length to hold the artifact to
            return
        yield check(longest, brief=True)


def check_examples(executor: Executor, built: Step, scored: Step) -> None:
    """Holds the outputs that `scored` recorded to the source's, which gets no padding."""
    job, source = executor.job, _source_request(executor.job)
    assert job.examples
    if _is_source(job, built):
        return
    gears = job.timed_shapes if source.backend.fixes_shapes else ()
    exact = scoring_step(source, plan_build(source), job.examples, gears)
    if not is_built(exact, job.manifest.cache_dir):  # else the baseline has run them all
        exact = scoring_step(source, plan_build(source), job.task.checked(job.examples), gears)
    if error := _compare(executor, scored, exact)[1]:
        raise type(error)(f"On your examples: {error}")


def _compare(
    executor: Executor, ours: Step, exact: Step
) -> tuple[dict[str, float], JobError | None]:
    job = executor.job
    arguments = {
        "ours": ours,
        "exact": exact,
        "required": job.task.required_outputs,
        "tolerance": None if job.lossy else job.task.tolerance,
    }
    step = Step("infersweep.bench.scoring:check", arguments, job.backend.worker, ("numpy",))
    compared = executor.build(step, "checking")
    distances = {k: v for k, v in compared.facts.metrics.items() if k.startswith("output_")}
    for kind in (UnsupportedError, MismatchError):
        if (reason := compared.folder / kind.status).exists():
            return distances, kind(reason.read_text(encoding="utf-8"))
    return distances, None


def _source_request(job: Job) -> Request:
    name = job.manifest.reference[job.request.source.kind]
    plain = job.manifest.plain(name).replace(profile=False, device="cpu")
    return replace(job.request, manifest=plain, calibration=None)


def _source_probe(job: Job, shapes: Shapes, brief: bool = False) -> Step:
    source = _source_request(job)
    source = replace(source, gears=(shapes,)) if shapes not in source.gears else source
    return probe_step(source, plan_build(source), shapes, brief)


def _is_source(job: Job, built: Step) -> bool:
    source = _source_request(job)
    runs_alike = job.backend is source.backend and not job.manifest.backend.python
    return runs_alike and job.cohort.device == "cpu" and built.digest == plan_build(source).digest
