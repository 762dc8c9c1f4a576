"""Times jobs in shuffled rounds, so that a slow spell of the machine falls on all alike."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil

from infersweep.base.progress import Progress
from infersweep.bench.scopes.model import RoundPart
from infersweep.bench.sessions import time_round
from infersweep.plan.jobs import Job
from infersweep.run.attempt import Attempt
from infersweep.serving.timing import Regimen
from infersweep.workers.pool import Call

_JOBS_TOGETHER = 24
"""Jobs in a batch share model loads, but an interruption loses the whole batch."""
_MIN_CALLS = 30


def in_batches(attempts: Sequence[Attempt]) -> Iterator[list[Attempt]]:
    """A batch holds whole cohorts, since a job is timed beside its baseline."""
    cohorts: dict[str, list[Attempt]] = {}
    for attempt in attempts:
        cohorts.setdefault(attempt.job.baseline, []).append(attempt)
    batch: list[Attempt] = []
    for cohort in cohorts.values():
        shares_nothing = {a.session_key for a in batch}.isdisjoint(a.session_key for a in cohort)
        if batch and (shares_nothing or len(batch) + len(cohort) > _JOBS_TOGETHER):
            yield batch
            batch = []
        batch += cohort
    if batch:
        yield batch


def measure(attempts: Sequence[Attempt], progress: Progress) -> None:
    rounds = {attempt: attempt.job.manifest.measure.rounds for attempt in attempts}
    total = sum(count for attempt, count in rounds.items() if not attempt.error)
    for number in range(max(rounds.values(), default=0)):
        groups: dict[object, list[Attempt]] = {}
        for attempt in random.sample(attempts, len(attempts)):
            if number < rounds[attempt] and not attempt.error:
                groups.setdefault(attempt.session_key, []).append(attempt)
        for group in groups.values():
            progress.show(group[0].job.name, "timing", sum(len(a.rounds) for a in attempts), total)
            _time(group, number)


def _time(group: Sequence[Attempt], number: int) -> None:
    first, job = group[0], group[0].job
    parts = [_part(attempt.job, number) for attempt in group]
    arguments = job.request.folder, job.request.target, job.scope, job.task, parts
    call = Call.of(job.backend.worker, time_round, *arguments)
    imports = job.request.target.imports + [job.task.pipeline_import] * job.scope.times_examples
    with first.guarded():
        rounds = first.call(replace(call, imports=imports, alone=True), sharing=group).value
        for attempt, round_ in zip(group, rounds, strict=True):
            attempt.rounds.append(round_)
    if first.error and len(group) > 1:  # timed one by one, only the job at fault fails
        first.error = None
        for attempt in group:
            _time([attempt], number)


def _part(job: Job, number: int) -> RoundPart:
    measure, shapes = job.manifest.measure, job.shapes
    share = measure.seconds / measure.rounds
    counted = len(range(number, measure.iterations or 0, measure.rounds))
    calls = counted or ceil(_MIN_CALLS / measure.rounds)
    regimen = Regimen(job.request.cores, 0 if counted else share, calls, measure.warmup, share / 2)
    setup = job.task.setup(shapes, job.fixed_gears)
    examples = job.scope.timed_examples(job.task, shapes, job.examples)
    return RoundPart(number, shapes, job.timed_shapes, regimen, setup, examples)
