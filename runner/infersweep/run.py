"""Runs manifests: plan, build, verify, score, measure, and a result.json for each job."""

import json
import platform
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile

from omegaconf import OmegaConf

from infersweep import stats, verify
from infersweep.backend import plan_build
from infersweep.cache import link_files
from infersweep.digests import library_version
from infersweep.errors import InputError, JobError
from infersweep.executor import Executor, session_arguments, session_step
from infersweep.manifest import Manifest
from infersweep.plan import Job, plan
from infersweep.progress import Progress
from infersweep.result import Result, Variant, claimed, read_result, write_result
from infersweep.scores import Scores, against_baseline, read_scores
from infersweep.sessions import Round
from infersweep.steps import Facts, Step
from infersweep.workers import Call, Workers


@dataclass
class _Attempt:
    """What is known about a job so far."""

    job: Job
    executor: Executor
    source_outputs: Path
    step: Step | None = None
    kept: bool = False
    """An earlier run finished it. It runs again only as a baseline for others."""
    error: JobError | None = None
    libraries: set[str] = field(default_factory=lambda: {"infersweep"})
    facts: Facts = field(default_factory=Facts)
    metrics: dict[str, float] = field(default_factory=dict)
    scores: Scores | None = None
    rounds: list[Round] = field(default_factory=list)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self.error = error
        except OSError as error:
            self.error = JobError(str(error))


def run(
    manifests: Sequence[Manifest],
    workers: Workers,
    progress: Progress,
    before_work: Callable[[], None] = lambda: None,
) -> None:
    """Bad input raises InputError before `before_work`. What goes wrong later costs one row."""
    jobs = plan(manifests)
    attempts = {job.name: _check(job, workers, progress) for job in jobs}
    before_work()
    with claimed(manifests[0].output_dir, {job.name: job.identity for job in jobs}):
        open_jobs = {job for job in jobs if not _is_finished(job)}
        needed = {name for job in open_jobs for name in (job.name, job.baseline)}
        todo = [attempt for name, attempt in attempts.items() if name in needed]
        for attempt in todo:
            attempt.kept = attempt.job not in open_jobs
            with attempt.guarded():
                _prepare(attempt)
            progress.done(attempt.job.name, attempt.error.status if attempt.error else "ready")
        for name in dict.fromkeys(attempt.job.baseline for attempt in todo):
            cohort = [attempt for attempt in todo if attempt.job.baseline == name]
            _measure(cohort, progress)
            for attempt in cohort:
                _conclude(attempt, attempts[name])


def _check(job: Job, workers: Workers, progress: Progress) -> _Attempt:
    """The last checks of the input, so their log is not yet in the output folder."""
    with NamedTemporaryFile() as log:
        try:
            outputs = verify.run_source(Executor(job, workers, progress, Path(log.name)))
        except OSError as error:
            raise InputError(f"Cannot use cache_dir {job.manifest.cache_dir}: {error}") from None
    attempt = _Attempt(job, Executor(job, workers, progress, job.folder / "job.log"), outputs)
    with attempt.guarded():
        attempt.step = plan_build(job.backend, job.request)
    return attempt


def _is_finished(job: Job) -> bool:
    result = read_result(job.folder)
    baseline = read_result(job.folder.with_name(job.baseline))
    return all(known and known.status == "ok" for known in (result, baseline))


def _prepare(attempt: _Attempt) -> None:
    """Builds, verifies and scores."""
    job, executor = attempt.job, attempt.executor
    (job.folder / "benchmark").mkdir(parents=True, exist_ok=True)
    OmegaConf.save(job.manifest.model_dump(mode="json"), job.folder / "manifest.yaml")
    executor.log.touch()
    if not (step := attempt.step):
        return

    attempt.libraries.update(job.backend.libraries, *(link.libraries for link in step.chain()))
    artifact = executor.build(step, "building")
    link_files(artifact.folder, job.request.folder)
    attempt.facts = artifact.facts
    attempt.metrics |= artifact.facts.metrics
    attempt.metrics |= {"model_size_mb": artifact.size_bytes / 1e6, "build_s": artifact.seconds}

    probed = executor.build(session_step("probe", job, job.backend, step), "checking")
    pairs = verify.paired_outputs(attempt.source_outputs, probed.folder)
    attempt.metrics |= probed.facts.metrics | verify.distances(pairs)
    verify.check(pairs, job.manifest.lossy)

    if job.examples:
        scoring = session_step("score", job, job.backend, step, examples=job.examples)
        scored = executor.build(scoring, "scoring")
        shutil.copy(scored.folder / "predictions.jsonl", job.folder / "benchmark")
        attempt.scores = read_scores(job, scored)


def _measure(attempts: Sequence[_Attempt], progress: Progress) -> None:
    """In shuffled rounds, so that a slow spell of the machine falls on every job alike."""
    ready = [attempt for attempt in attempts if not attempt.error]
    turns = [(n, attempt) for attempt in ready for n in range(attempt.job.manifest.measure.rounds)]
    random.shuffle(turns)
    turns.sort(key=lambda turn: turn[0])
    for done, (number, attempt) in enumerate(turns):
        job = attempt.job
        if not attempt.error:
            progress.show(job.name, "timing", done, len(turns))
            arguments = session_arguments(job, job.backend)
            arguments |= {
                "artifact": job.request.folder,
                "measure": job.manifest.measure,
                "number": number,
            }
            call = Call(job.backend.worker, "infersweep.sessions:time_round", arguments, alone=True)
            with attempt.guarded():
                attempt.rounds.append(attempt.executor.call(call).value)


def _conclude(attempt: _Attempt, baseline: _Attempt) -> None:
    if attempt.kept:
        return
    job, manifest, metrics = attempt.job, attempt.job.manifest, dict(attempt.metrics)
    if attempt.scores:
        metrics |= against_baseline(attempt.scores, baseline.scores, manifest.lossy)
    rounds = [] if attempt.error else [round_.samples for round_ in attempt.rounds]
    if rounds:
        first_shape = next(iter(job.request.shapes.values()), ())
        metrics |= stats.latency(rounds, batch=first_shape[0] if first_shape else 1)
        metrics["load_s"] = median(round_.load_seconds for round_ in attempt.rounds)
        if not baseline.error:
            metrics |= stats.speedup(rounds, [round_.samples for round_ in baseline.rounds])
        (job.folder / "benchmark" / "samples.json").write_text(json.dumps({"rounds_s": rounds}))
    result = Result(
        job=job.name,
        baseline=job.baseline,
        requested=job.requested,
        cohort=job.cohort,
        variant=Variant(
            backend=manifest.backend.name,
            optimization=manifest.optimization,
            quantization=manifest.quantization.name,
            precision=manifest.precision,
            tuning_trials=manifest.tuning.trials,
        ),
        lossy=manifest.lossy,
        goal=manifest.goal,
        status=attempt.error.status if attempt.error else "ok",
        reason=str(attempt.error or ""),
        metrics=metrics,
        curves=attempt.facts.curves,
        round_medians_ms=tuple(median(samples) * 1e3 for samples in rounds),
        scoring=attempt.scores.scoring if attempt.scores else None,
        risk=attempt.facts.risk,
        notes=attempt.facts.notes,
        environment={
            "instruction_sets": job.request.cpu.instruction_sets,
            "python": platform.python_version(),
            "libraries": {name: library_version(name) for name in sorted(attempt.libraries)},
            "model": job.request.source.content,
            "data": job.examples.digest if job.examples else None,
        },
    )
    write_result(job.folder, result)
