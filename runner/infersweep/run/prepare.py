"""The stages before timing: build a job, check it against the source, score it, profile it."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import yaml

from infersweep.base.digests import hash_file
from infersweep.base.files import write_whole
from infersweep.base.progress import Progress
from infersweep.bench import scoring, sessions
from infersweep.cache import is_built, link_files
from infersweep.errors import InfersweepError, JobError
from infersweep.manifest import PLACES
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import plan_build
from infersweep.results.measurements import Measurements
from infersweep.results.records import CHANGED, SCORING, Scoring, Variant
from infersweep.run import verify
from infersweep.run.attempt import Attempt
from infersweep.run.packaging import describe_pipeline
from infersweep.serving.pipeline import ANY_SIZE
from infersweep.serving.tensors import Shapes, format_shapes
from infersweep.steps import Facts, Step
from infersweep.workers.pool import Call, Import, Workers

LOG = "job.log"


def begin(job: Job, workers: Workers, progress: Progress) -> Attempt:
    """Runs the source. That is a check of the input, so it writes nothing to the output folder."""
    with NamedTemporaryFile() as log:
        verify.run_source(Attempt(job, workers, progress, Path(log.name)))
    attempt = Attempt(job, workers, progress, job.folder / LOG)
    try:
        attempt.step = plan_build(job.request)
    except JobError as error:
        attempt.error = error
    return attempt


def preload(jobs: Sequence[Job], workers: Workers) -> None:
    """Has the workers import what they will need, while the first builds leave a core idle."""
    needed: dict[str, list[str]] = defaultdict(list)
    for job in {Variant.of(job.manifest): job for job in jobs}.values():
        with suppress(JobError):
            last = plan_build(job.request)
            for step in last.chain() if not is_built(last, job.manifest.cache_dir) else ():
                if not is_built(step, job.manifest.cache_dir):
                    needed[step.worker].append(step.function)
            modules = [one.module for one in job.request.target.imports]
            needed[job.backend.worker] += [scoring.__name__, *modules]
    for worker, names in needed.items():
        workers.preload(worker, *names)


def start_early(job: Job, workers: Workers, progress: Progress) -> None:
    """Builds the steps that need only the source, such as the export, while the input is checked.

    Should that fail, the job tries again, with its own log.
    """
    with NamedTemporaryFile() as log, suppress(InfersweepError, OSError):
        early: list[Step] = []
        for step in plan_build(job.request).chain():
            if step.arguments.keys() - step.inputs.keys() - {"source", "shape"} or step.search:
                break
            early.append(step)
        for step in early[-1:]:
            Attempt(job, workers, progress, Path(log.name)).build(step, "building")


def write_manifest(job: Job) -> None:
    (job.folder / "benchmark").mkdir(parents=True, exist_ok=True)
    _save_manifest(job, "manifest.yaml")
    (job.folder / LOG).touch()


def make_folder(job: Job) -> None:
    write_manifest(job)
    for name, text in job.backend.settings_files(job.request).items():
        job.request.folder.mkdir(exist_ok=True)
        write_whole(job.request.folder / name, text)


def _save_manifest(job: Job, name: str, **changes: object) -> None:
    values = job.manifest.model_dump(mode="json", exclude=PLACES) | changes
    write_whole(job.folder / name, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def build(attempt: Attempt, twin: Attempt | None = None) -> None:
    """`twin` is a job of this sweep that already has the same artifact."""
    assert attempt.step
    job, artifact = attempt.job, attempt.build(attempt.step, "building")
    if not attempt.kept:  # a kept job's folder already holds the files that were scored
        if twin and not twin.kept:
            link_files(twin.job.request.folder, job.request.folder)
        else:  # through a link, saving over a file in the sweep's folder would change the cache
            link_files(artifact.folder, job.request.folder, copy=True)
        attempt.files = {f"convert/{name}": own for name, own in artifact.hashes.items()}
        if job.scope.serves:
            described = describe_pipeline(job, artifact.facts)
            attempt.files |= {str(f.relative_to(job.folder)): hash_file(f) for f in described}
    if chosen := artifact.facts.chosen:
        _save_manifest(job, "winner.yaml", **chosen)
    cost = Measurements(model_size_mb=artifact.size_bytes / 1e6, build_s=artifact.seconds)
    attempt.facts, attempt.metrics = artifact.facts, cost | artifact.facts.metrics


def check(attempts: Sequence[Attempt]) -> None:
    """Checks jobs that share an artifact and its gears, once for them all."""
    first, checks = attempts[0], list[tuple[Shapes, Facts, scoring.Check]]()
    assert first.step
    with first.guarded():
        checks.extend(verify.check_shapes(first, first.step))
    error = first.error
    for shapes, error in [(shapes, found.error) for shapes, _, found in checks if found.error][:1]:
        if len(first.job.fixed_gears) > 1:
            error = type(error)(f"At its gear {format_shapes(shapes)}: {error}")
        elif shapes != first.job.shapes:
            error = type(error)(f"At {format_shapes(shapes)}, which it would serve too: {error}")
    checks.sort(key=lambda one: one[2].distances.output_max_abs_diff)  # so the worst is reported
    for attempt in attempts:
        attempt.error = error
        for shapes, facts, found in checks:
            if shapes in attempt.job.timed_shapes:
                attempt.facts = attempt.facts.then(facts)
                attempt.metrics |= found.distances | facts.metrics


def score(attempt: Attempt, baseline: Attempt) -> None:
    job, kept_in = attempt.job, attempt.job.folder / "benchmark"
    if not (job.examples and attempt.step):
        return
    scored = verify.scoring_step(job.request, attempt.step, job.examples, job.timed_shapes)
    shutil.copy(attempt.build(scored, "scoring").folder / sessions.PREDICTIONS, kept_in)
    verify.check_examples(attempt, attempt.step, scored, job.examples)
    attempt.scored = scored
    theirs = baseline.scored.folder if baseline.scored else None
    arguments = scored.folder, theirs, job.task, job.examples, job.lossy
    step = Step.of(job.backend.worker, scoring.against_baseline, *arguments)
    compared = attempt.build(step, "scoring")
    attempt.metrics |= compared.facts.metrics
    how = Scoring.model_validate_json((compared.folder / SCORING).read_bytes())
    has_one_length = ANY_SIZE not in scored.arguments["setup"].gears[0][1:2]
    is_padded = bool(how.median_length) and has_one_length and not job.scope.times_examples
    longest = job.task.longest_shape  # a model with a fixed length has none
    at_limit = bool(how.median_length) and (
        not longest or next(iter(job.shapes.values()))[1] >= longest[1]
    )
    attempt.scoring = how.replace(padded=is_padded, at_limit=at_limit)
    if theirs:
        shutil.copy(compared.folder / CHANGED, kept_in)


def profile(attempt: Attempt) -> None:
    job, request, profiler = attempt.job, attempt.job.request, attempt.job.backend.profiler
    if job.manifest.profile and profiler and not attempt.kept:
        arguments = request.folder, profiler, request.target, job.task, job.shapes
        call = Call.of(job.backend.worker, sessions.profile, job.folder / "profiling", *arguments)
        attempt.progress.show(job.name, "profiling")
        attempt.call(replace(call, imports=[Import(profiler)], alone=True))
