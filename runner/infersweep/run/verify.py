"""Runs an artifact and its source on the same inputs, generated and the user's, and compares."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from infersweep.backend import Request
from infersweep.bench import scoring, sessions
from infersweep.bench.scopes import scope_of
from infersweep.bench.scoring import CHECK, Check
from infersweep.cache import is_built
from infersweep.errors import InputError, JobError
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import plan_build
from infersweep.run.attempt import Attempt
from infersweep.serving.tensors import Shapes
from infersweep.steps import Facts, Step
from infersweep.tasks.base import Examples
from infersweep.workers.pool import Import


def run_source(attempt: Attempt) -> None:
    """Raises InputError if the source cannot run at the job's shape: nothing could be checked."""
    job, kind = attempt.job, attempt.job.request.source.kind
    try:
        probe = _probe(*_source(job, job.shapes), job.shapes)
        # A checkpoint is being exported meanwhile, and its spinning threads would slow both.
        attempt.build(replace(probe, alone=kind == "checkpoint"), "running source")
    except (JobError, OSError) as error:
        where = f"{job.manifest.reference[kind]} at input_shape {job.cohort.input_shape}"
        raise InputError(f"{job.cohort.model} does not run on {where}: {error}") from None


def check_shapes(attempt: Attempt, built: Step) -> Iterator[tuple[Shapes, Facts, Check]]:
    """Checks every shape that the artifact serves, since whoever loads it gets them all."""
    job = attempt.job
    for shapes in job.gears:
        ours, exact = _probe(job.request, built, shapes), _probe(*_source(job, shapes), shapes)
        yield shapes, attempt.build(ours, "checking").facts, _compare(attempt, ours, exact)
    longest = job.task.longest_checked(job.shapes)
    if longest and not (job.fixed_gears or job.lossy or _is_source(job, built)):
        exact = _probe_once(*_source(job, longest), longest)
        try:
            attempt.build(exact, "running source")
        except JobError:  # the source fails at that length, so there is nothing to compare with
            return
        yield longest, Facts(), _compare(attempt, _probe_once(job.request, built, longest), exact)


def check_examples(attempt: Attempt, built: Step, scored: Step, examples: Examples) -> None:
    """Compares the outputs that `scored` recorded with the source's, on unpadded examples."""
    job, (source, plain) = attempt.job, _source(attempt.job, attempt.job.shapes)
    if _is_source(job, built):
        return
    exact = scoring_step(source, plain, examples, job.timed_shapes)
    if not is_built(exact, job.manifest.cache_dir):  # else the baseline has run them all
        exact = scoring_step(source, plain, job.task.checked(examples), job.timed_shapes)
    if error := _compare(attempt, scored, exact).error:
        raise type(error)(f"On your examples: {error}")


def scoring_step(request: Request, built: Step, data: Examples, gears: Sequence[Shapes]) -> Step:
    """Runs the examples. If the artifact has fixed shapes, they are padded to one of `gears`."""
    backend, task = request.backend, request.task
    setup = task.setup(request.shapes, gears if backend.fixes_shapes else (), batch=1)
    step = Step.of(backend.worker, sessions.score, built.folder, request.target, task, setup, data)
    return _in_session(step, request, task.pipeline_import)


def _probe(request: Request, built: Step, shapes: Shapes) -> Step:
    backend, target, scope = request.backend, request.target, scope_of(request.manifest)
    arguments = built.folder, target, scope, request.task, shapes, backend.fixes_shapes
    step = _in_session(Step.of(backend.worker, sessions.probe, *arguments), request)
    return replace(step, alone=target.device != "cpu")  # a GPU reports only its total free memory


def _probe_once(request: Request, built: Step, shapes: Shapes) -> Step:
    arguments = built.folder, request.target, request.task, shapes
    return _in_session(Step.of(request.backend.worker, sessions.probe_once, *arguments), request)


def _in_session(step: Step, request: Request, *more: Import) -> Step:
    libraries, imports = ("numpy", *request.task.libraries), [*request.target.imports, *more]
    code = (request.backend.session,)
    return replace(step, libraries=libraries, code=code, imports=imports, measures=True)


def _compare(attempt: Attempt, ours: Step, exact: Step) -> Check:
    job, worker = attempt.job, attempt.job.backend.worker
    step = Step.of(worker, scoring.check, ours.folder, exact.folder, job.task, job.lossy)
    return Check.model_validate_json((attempt.build(step, "checking").folder / CHECK).read_bytes())


def _source(job: Job, shapes: Shapes) -> tuple[Request, Step]:
    """The unchanged model on its reference backend, built for these shapes."""
    name = job.manifest.reference[job.request.source.kind]
    plain = job.manifest.plain(name).replace(profile=False, device="cpu")
    gears = job.gears if shapes in job.gears else (shapes,)
    request = replace(job.request, manifest=plain, gears=gears, calibration=None)
    return request, plan_build(request)


def _is_source(job: Job, built: Step) -> bool:
    source, plain = _source(job, job.shapes)
    runs_alike = job.backend is source.backend and job.request.target == source.target
    return runs_alike and built.digest == plain.digest
