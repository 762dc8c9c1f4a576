"""Checks an artifact's outputs against the source's, on generated inputs and on the user's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from infersweep.backend import Request
from infersweep.bench import scoring
from infersweep.cache import is_built
from infersweep.errors import InputError, JobError, MismatchError, UnsupportedError
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import plan_build
from infersweep.results.measurements import Measurements
from infersweep.run.attempt import Attempt
from infersweep.run.session_steps import probe_step, scoring_step
from infersweep.serving.tensors import Shapes, format_shapes
from infersweep.steps import Facts, Step


@dataclass(frozen=True)
class Checked:
    """What the check of one shape found."""

    facts: Facts
    metrics: Measurements
    error: JobError | None


def run_source(attempt: Attempt) -> None:
    """Raises InputError if the source cannot run at the job's shape: nothing could be checked."""
    job = attempt.job
    try:
        probe = _source_probe(job, job.shapes)
        # A checkpoint is being exported meanwhile, and its spinning threads would slow both.
        is_exported = job.request.source.kind == "checkpoint"
        attempt.build(replace(probe, alone=is_exported), "running source")
    except (JobError, OSError) as error:
        name = job.manifest.reference[job.request.source.kind]
        cause = f"{job.cohort.model} does not run on {name} at input_shape {job.cohort.input_shape}"
        raise InputError(f"{cause}: {error}") from None


def check_shapes(attempt: Attempt, built: Step) -> Iterator[tuple[str, Checked]]:
    """Checks every shape that the artifact serves, since whoever loads it gets them all."""
    job = attempt.job

    def check(shapes: Shapes, brief: bool = False) -> tuple[str, Checked]:
        ours = probe_step(job.request, built, shapes, brief)
        facts = attempt.build(ours, "checking").facts
        distances, error = _compare(attempt, ours, _source_probe(job, shapes, brief))
        return format_shapes(shapes), Checked(facts, distances | facts.metrics, error)

    yield from map(check, job.gears)
    longest = job.task.longest_checked(job.shapes)
    if longest and not (job.fixed_gears or job.lossy or _is_source(job, built)):
        try:
            attempt.build(_source_probe(job, longest, brief=True), "running source")
        except JobError:  # the source fails at that length, so there is nothing to compare with
            return
        yield check(longest, brief=True)


def check_examples(attempt: Attempt, built: Step, scored: Step) -> None:
    """Compares the outputs that `scored` recorded with the source's, on unpadded examples."""
    job, source = attempt.job, _source_request(attempt.job)
    assert job.examples
    if _is_source(job, built):
        return
    gears = job.timed_shapes if source.backend.fixes_shapes else ()
    exact = scoring_step(source, plan_build(source), job.examples, gears)
    if not is_built(exact, job.manifest.cache_dir):  # else the baseline has run them all
        exact = scoring_step(source, plan_build(source), job.task.checked(job.examples), gears)
    if error := _compare(attempt, scored, exact)[1]:
        raise type(error)(f"On your examples: {error}")


def _compare(attempt: Attempt, ours: Step, exact: Step) -> tuple[Measurements, JobError | None]:
    job = attempt.job
    step = Step.of(
        job.backend.worker,
        scoring.check,
        ours=ours.folder,
        exact=exact.folder,
        required=job.task.required_outputs,
        tolerance=None if job.lossy else job.task.tolerance,
    )
    compared = attempt.build(step, "checking")
    found = Measurements() | compared.facts.metrics  # these include the source's own
    distances = Measurements(
        output_max_abs_diff=found.output_max_abs_diff, output_cosine=found.output_cosine
    )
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
    runs_alike = job.backend is source.backend and job.request.target == source.target
    return runs_alike and built.digest == plan_build(source).digest
