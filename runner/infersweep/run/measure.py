"""Times jobs in shuffled rounds, so that a slow spell of the machine falls on all alike."""

import random
from collections.abc import Iterator, Sequence

from infersweep.base.progress import Progress
from infersweep.bench.sessions import Turn
from infersweep.run.attempt import Attempt
from infersweep.run.executor import session_arguments
from infersweep.workers.pool import Call

_JOBS_TOGETHER = 24
"""More would share more loads, and lose more to an interruption."""
_MOST_EXAMPLES = 5000


def in_batches(attempts: Sequence[Attempt]) -> Iterator[list[Attempt]]:
    """Whole cohorts, since a job is timed beside its baseline."""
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
    arguments = session_arguments(job.request)
    arguments |= {"artifact": job.request.folder, "turns": [_turn(a, number) for a in group]}
    if job.cohort.scope == "pipeline":
        arguments["pipeline"] = job.task.imported_pipeline
    call = Call(job.backend.worker, "infersweep.bench.sessions:time_round", arguments, alone=True)
    with first.guarded():
        rounds = first.executor.call(call, sharing=[attempt.executor for attempt in group]).value
        for attempt, round_ in zip(group, rounds, strict=True):
            attempt.rounds.append(round_)
    if first.error and len(group) > 1:  # alone, the one at fault costs only its own row
        first.error = None
        for attempt in group:
            _time([attempt], number)


def _turn(attempt: Attempt, number: int) -> Turn:
    job, shapes, examples = attempt.job, attempt.job.request.shapes, []
    if job.cohort.scope == "pipeline":
        examples = list(job.examples.inputs) if job.examples else [job.task.raw_sample(shapes)]
        examples = examples[:: 1 + len(examples) // _MOST_EXAMPLES]
    return Turn(
        number,
        shapes,
        job.timed_shapes,
        job.manifest.measure,
        job.task.setup(shapes, job.fixed_gears),
        examples,
    )
