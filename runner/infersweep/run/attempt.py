"""A job while it runs: its time budget, what has been measured so far, and its result."""

import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Self, TypeVar

from infersweep import cache
from infersweep.base import stats
from infersweep.base.digests import library_version
from infersweep.base.progress import Progress
from infersweep.bench.sessions import Round
from infersweep.errors import InputError, JobError, UnsupportedError
from infersweep.model.source import Source
from infersweep.plan.jobs import Job
from infersweep.plan.naming import options_of
from infersweep.results.measurements import Measurements
from infersweep.results.records import Result, Scoring, Variant, save_measured
from infersweep.steps import Artifact, Facts, Step
from infersweep.workers.pool import Call, Reply, Workers

T = TypeVar("T")


def bare_result(job: Job) -> Result:
    """What is known of a job before it runs."""
    manifest = job.manifest
    return Result(
        job=job.name,
        baseline=job.baseline,
        requested=bool(job.requested_by),
        cohort=job.cohort,
        variant=Variant.of(manifest, job.backend.exports(job.task.source)),
        options=options_of(manifest),
        lossy=job.lossy,
        serves=job.scope.serves,
        goal=manifest.goal,
        status="failed",
        host=job.host,
    )


@dataclass(eq=False)
class Attempt:
    job: Job
    workers: Workers
    progress: Progress
    log: Path
    seconds_used: float = 0
    step: Step | None = None
    """The last step of the chain that builds its artifact. None if the backend refused the job."""
    kept: bool = False
    """Whether an earlier run finished it. It then runs again only as a baseline for others."""
    error: JobError | None = None
    facts: Facts = field(default_factory=Facts)
    metrics: Measurements = field(default_factory=Measurements)
    files: dict[str, str] = field(default_factory=dict)
    scored: Step | None = None
    """The step that ran it on the examples."""
    scoring: Scoring | None = None
    rounds: list[Round] = field(default_factory=list)

    @property
    def session_key(self) -> object:
        """Equal for jobs that one loaded session can serve."""
        job, built = self.job, self.step and self.step.digest
        return built and (built, job.backend, job.task, job.scope, job.request.target)

    def build(self, step: Step, activity: str) -> Artifact:
        self.progress.show(self.job.name, activity)
        on_wait = partial(self.progress.waiting, self.job.name, "is building the same")
        return cache.build(step, self.job.manifest.cache_dir, self.call, on_wait)

    def call(self, call: Call[T], sharing: Sequence["Attempt"] = ()) -> Reply[T]:
        """Runs it in a worker. The jobs that are `sharing` the call split its time between them."""
        payers = sharing or [self]
        left = sum(payer.job.manifest.timeout - payer.seconds_used for payer in payers)
        report = partial(self.progress.show, self.job.name)
        on_wait = partial(self.progress.waiting, self.job.name, "is ahead of it on this machine")
        try:
            timeout = None if call.endless else max(left, 0)
            reply = self.workers.call(call, self.log, timeout, report, on_wait)
        except ImportError as error:
            raise UnsupportedError(f"{error}. {self.job.backend.install_advice}") from None
        if any(isinstance(argument, Source) for argument in call.arguments.values()):
            self.job.request.source.require_unchanged()
        for payer in () if call.endless else payers:
            payer.seconds_used += reply.seconds / len(payers)
        return reply

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            self.error = error
        except (OSError, InputError) as error:
            self.error = JobError(str(error))

    def conclude(self, baseline: Self) -> None:
        if self.kept:
            return
        job, metrics, curves = self.job, self.metrics, dict(self.facts.curves)
        rounds = [] if self.error else [round_.samples for round_ in self.rounds]
        if rounds:
            first_shape = next(iter(job.shapes.values()), ())
            metrics |= Measurements.of_calls(rounds, batch=first_shape[0] if first_shape else 1)
            metrics |= Measurements(load_s=median(round_.load_seconds for round_ in self.rounds))
            curves |= job.scope.timed_curves(rounds)
            if not baseline.error:
                ratio, low, high = stats.speedup(rounds, [one.samples for one in baseline.rounds])
                metrics |= Measurements(speedup=ratio, speedup_low=low, speedup_high=high)
            (job.folder / "benchmark" / "samples.json").write_text(json.dumps({"rounds_s": rounds}))
        data_notes = job.examples.notes if job.examples else ()
        result = bare_result(job).replace(
            status=self.error.status if self.error else "ok",
            reason=str(self.error or ""),
            metrics=metrics,
            curves=curves,
            round_medians_ms=tuple(median(samples) * 1e3 for samples in rounds),
            busy=round(max(0, fmean([round_.busy for round_ in self.rounds] or [0])), 3),
            round_handovers_us=tuple(one.handover_seconds * 1e6 for one in self.rounds),
            scoring=self.scoring,
            risk=self.facts.risk,
            doubt=job.task.doubt(job.shapes),
            notes=(*self.facts.notes, *job.task.notes(), *data_notes),
            files=self.files,
            environment=self._environment(),
        )
        save_measured(job.folder, Result.model_validate(dict(result)))

    def _environment(self) -> dict[str, object]:
        job, target = self.job, self.job.request.target
        libraries = {"infersweep", "numpy", *job.task.libraries}
        libraries.update(target.beside_pipeline(target.versions))
        libraries.update(*(step.libraries for step in self.step.chain()) if self.step else ())
        return {
            "instruction_sets": job.request.cpu.instruction_sets,
            "python": platform.python_version(),
            "libraries": {name: library_version(name) for name in sorted(libraries)},
            "interpreter": target.describe(),
            "model": job.request.source.content,
            "data": job.examples.digest if job.examples else None,
        }
