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
from infersweep.bench.sessions import PREDICTIONS
from infersweep.cache import copy_files, is_built, link_files
from infersweep.errors import InfersweepError, JobError
from infersweep.manifest import PLACES
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import plan_build
from infersweep.results.measurements import Measurements
from infersweep.results.records import CHANGED, PIPELINE, SCORING, Scoring
from infersweep.run import verify
from infersweep.run.attempt import Attempt, variant_of
from infersweep.run.packaging import describe_pipeline
from infersweep.run.session_steps import scoring_step
from infersweep.serving.pipeline import ANY_SIZE
from infersweep.serving.tensors import format_shapes
from infersweep.steps import Step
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
    """Imports what will be needed, while the checks and the first builds leave a core idle."""
    needed: dict[str, list[str]] = defaultdict(list)
    for job in {variant_of(job.manifest): job for job in jobs}.values():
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
    """Builds its first step, such as the export, into the cache while the input is being checked.

    Should that fail, the job tries again, with its own log.
    """
    with NamedTemporaryFile() as log, suppress(InfersweepError, OSError):
        first = next(plan_build(job.request).chain())
        if first.arguments.keys() == {"source"}:
            Attempt(job, workers, progress, Path(log.name)).build(first, "building")


def write_manifest(job: Job) -> None:
    (job.folder / "benchmark").mkdir(parents=True, exist_ok=True)
    _save(job.manifest.model_dump(mode="json", exclude=PLACES), job.folder / "manifest.yaml")
    (job.folder / LOG).touch()


def make_folder(job: Job) -> None:
    write_manifest(job)
    for name, text in job.backend.settings_files(job.request).items():
        job.request.folder.mkdir(exist_ok=True)
        write_whole(job.request.folder / name, text)


def _save(manifest: dict[str, object], path: Path) -> None:
    path.write_bytes(
        yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True, encoding="utf-8")
    )


def build(attempt: Attempt, twin: Attempt | None = None) -> None:
    """`twin` is a job of this sweep that already has the same artifact."""
    assert attempt.step
    job, artifact = attempt.job, attempt.build(attempt.step, "building")
    if not attempt.kept:  # else its folder holds what it was scored with
        if twin and not twin.kept:
            link_files(twin.job.request.folder, job.request.folder)
        else:
            copy_files(artifact.folder, job.request.folder)
        attempt.files = {f"convert/{name}": own for name, own in artifact.hashes.items()}
        if job.scope.serves:
            described = describe_pipeline(job, artifact.facts)
            attempt.files |= {f"{PIPELINE}/{file.name}": hash_file(file) for file in described}
    if chosen := artifact.facts.chosen:
        manifest = attempt.job.manifest.model_dump(mode="json", exclude=PLACES)
        _save(manifest | chosen, attempt.job.folder / "winner.yaml")
    attempt.facts = artifact.facts
    attempt.metrics |= artifact.facts.metrics
    attempt.metrics |= Measurements(
        model_size_mb=artifact.size_bytes / 1e6, build_s=artifact.seconds
    )


def check(attempts: Sequence[Attempt]) -> None:
    """Checks jobs that share an artifact and its gears, once for them all."""
    first, checks = attempts[0], dict[str, verify.Checked]()
    assert first.step
    with first.guarded():
        checks.update(verify.check_shapes(first, first.step))
    error = first.error
    for wrong, error in [(shape, one.error) for shape, one in checks.items() if one.error][:1]:
        if len(first.job.fixed_gears) > 1:
            error = type(error)(f"At its gear {wrong}: {error}")
        elif wrong != format_shapes(first.job.shapes):
            error = type(error)(f"At {wrong}, which it would serve too: {error}")
    for attempt in attempts:
        attempt.error = error
        timed = [checks[s] for s in map(format_shapes, attempt.job.timed_shapes) if s in checks]
        for one in sorted(
            timed, key=lambda one: one.metrics.output_max_abs_diff
        ):  # the worst stays
            attempt.facts, attempt.metrics = (
                attempt.facts.then(one.facts),
                attempt.metrics | one.metrics,
            )


def score(attempt: Attempt, baseline: Attempt) -> None:
    job = attempt.job
    if not (job.examples and attempt.step):
        return
    gears = job.timed_shapes if job.fixed_gears else ()
    scored = scoring_step(job.request, attempt.step, job.examples, gears)
    shutil.copy(attempt.build(scored, "scoring").folder / PREDICTIONS, job.folder / "benchmark")
    verify.check_examples(attempt, attempt.step, scored)
    attempt.scored = scored
    is_padded = ANY_SIZE not in scored.arguments["setup"].gears[0][1:2]
    step = Step.of(
        job.backend.worker,
        scoring.against_baseline,
        ours=scored.folder,
        baseline=baseline.scored.folder if baseline.scored else None,
        task=job.task,
        examples=job.examples,
        lossy=job.lossy,
        padded=is_padded and not job.scope.times_examples,
    )
    compared = attempt.build(step, "scoring")
    attempt.metrics |= compared.facts.metrics
    attempt.scoring = Scoring.model_validate_json((compared.folder / SCORING).read_bytes())
    if baseline.scored:
        shutil.copy(compared.folder / CHANGED, job.folder / "benchmark")


def profile(attempt: Attempt) -> None:
    job = attempt.job
    if job.manifest.profile and job.backend.profiler and not attempt.kept:
        call = Call.of(
            job.backend.worker,
            sessions.profile,
            out=job.folder / "profiling",
            artifact=job.request.folder,
            profiler=job.backend.profiler,
            target=job.request.target,
            task=job.task,
            shapes=job.shapes,
        )
        attempt.progress.show(job.name, "profiling")
        attempt.call(replace(call, imports=[Import(job.backend.profiler)], alone=True))
