"""What is known about a job so far, and the result that it adds up to."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice
from statistics import fmean, median
from typing import Self

from infersweep.base import stats
from infersweep.base.digests import library_version
from infersweep.bench.sessions import Round
from infersweep.errors import InputError, JobError
from infersweep.manifest import Manifest
from infersweep.plan.jobs import Job
from infersweep.plan.naming import options_of
from infersweep.results.records import Result, Scoring, Variant, write_result
from infersweep.run.executor import Executor
from infersweep.steps import Facts, Step

_MOST_PLOTTED = 500


def variant_of(manifest: Manifest) -> Variant:
    return Variant(
        backend=manifest.backend.name,
        optimization=manifest.optimization,
        quantization=manifest.quantization.name,
        precision=manifest.precision,
        tuning_trials=manifest.tuning.trials,
    )


def bare_result(job: Job) -> Result:
    """What is known of a job before it runs."""
    manifest = job.manifest
    return Result(
        job=job.name,
        baseline=job.baseline,
        requested=bool(job.order.requested_by),
        cohort=job.cohort,
        variant=variant_of(manifest),
        options=options_of(manifest),
        lossy=job.lossy,
        goal=manifest.goal,
        status="failed",
        host=job.host,
    )


@dataclass(eq=False)
class Attempt:
    job: Job
    executor: Executor
    step: Step | None = None
    """The last that builds its artifact. None if the backend refused the job."""
    kept: bool = False
    """An earlier run finished it. It runs again only as a baseline for others."""
    error: JobError | None = None
    facts: Facts = field(default_factory=Facts)
    metrics: dict[str, float] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    scored: Step | None = None
    """The step that ran it on the examples."""
    scoring: Scoring | None = None
    rounds: list[Round] = field(default_factory=list)

    @property
    def session_key(self) -> object:
        """Equal for jobs that one loaded session can serve."""
        job = self.job
        where = job.manifest.backend.python, job.cohort.device, job.request.cores
        return self.step and (self.step.digest, job.backend, job.task, job.cohort.scope, where)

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
        job, metrics = self.job, dict(self.metrics)
        curves = dict(self.facts.curves)
        rounds = [] if self.error else [round_.samples for round_ in self.rounds]
        if rounds:
            first_shape = next(iter(job.request.shapes.values()), ())
            metrics |= stats.latency(rounds, batch=first_shape[0] if first_shape else 1)
            metrics["load_s"] = median(round_.load_seconds for round_ in self.rounds)
            if job.task.trains:
                steps = islice(chain(*rounds), _MOST_PLOTTED)
                curves["step_ms"] = [(n, seconds * 1e3) for n, seconds in enumerate(steps)]
            if not baseline.error:
                metrics |= stats.speedup(rounds, [round_.samples for round_ in baseline.rounds])
            (job.folder / "benchmark" / "samples.json").write_text(json.dumps({"rounds_s": rounds}))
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
            doubt=job.task.doubt(job.request.shapes),
            notes=(
                *self.facts.notes,
                *job.task.notes(),
                *(job.examples.notes if job.examples else ()),
            ),
            files=self.files,
            environment=self._environment(),
        )
        write_result(job.folder, Result.model_validate(dict(result)))

    def _environment(self) -> dict[str, object]:
        job = self.job
        interpreter, versions = (
            job.backend.interpreter(job.manifest),
            job.backend.versions(job.manifest),
        )
        libraries = {"infersweep", "numpy", *job.task.libraries, *(() if interpreter else versions)}
        libraries.update(*(step.libraries for step in self.step.chain()) if self.step else ())
        return {
            "instruction_sets": job.request.cpu.instruction_sets,
            "python": platform.python_version(),
            "libraries": {name: library_version(name) for name in sorted(libraries)},
            "interpreter": interpreter and {"python": interpreter.version, "libraries": versions},
            "model": job.request.source.content,
            "data": job.examples.digest if job.examples else None,
        }
