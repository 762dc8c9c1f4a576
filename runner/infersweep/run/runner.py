"""Takes a sweep's jobs through the stages: build, check, score and time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.pool import ThreadPool

from infersweep import cache
from infersweep.base.digests import digest
from infersweep.base.hardware import usable_memory
from infersweep.base.progress import Progress
from infersweep.plan.jobs import Job
from infersweep.results.records import can_be_kept, claimed
from infersweep.run import prepare
from infersweep.run.attempt import Attempt
from infersweep.run.measure import in_batches, measure
from infersweep.serving.host import usable_cpus
from infersweep.workers.pool import Workers

_MOST_AT_ONCE = 4
_MEMORY_FOR_A_BUILD = 8  # times the model's size


def claim_for(
    jobs: Sequence[Job], is_part: bool = False, continues: bool = False
) -> AbstractContextManager[None]:
    """Locks the jobs' output folder for this sweep."""
    identities = {job.name: job.identity for job in jobs}
    return claimed(jobs[0].manifest.output_dir, identities, is_part, continues)


def run(
    jobs: Sequence[Job],
    workers: Workers,
    progress: Progress,
    claim: AbstractContextManager[object],
    also_check: Callable[[], None] = lambda: None,
) -> None:
    """Bad input raises InputError before `claim` is entered. A later error fails one job."""
    in_use = cache.in_use(jobs[0].manifest.cache_dir)
    with in_use, ThreadPool(_at_once(jobs)) as pool, ThreadPool(2) as aside:
        also_checked = aside.apply_async(also_check)
        aside.apply_async(prepare.start_early, [jobs[-1], workers, progress])
        prepare.preload(jobs, workers)
        begun = pool.imap(lambda job: prepare.begin(job, workers, progress), jobs)
        attempts = {attempt.job.name: attempt for attempt in begun}
        also_checked.get()
        with claim:
            timed = {job.name for job in jobs if can_be_kept(job.folder)}
            open_jobs = {job for job in jobs if not {job.name, job.baseline} <= timed}
            if len(open_jobs) < len(jobs):
                progress.done(f"{len(jobs) - len(open_jobs)} jobs", "kept from before")
            needed = {name for job in open_jobs for name in (job.name, job.baseline)}
            todo = [attempt for name, attempt in attempts.items() if name in needed]
            for attempt in todo:
                attempt.kept = attempt.job not in open_jobs
                prepare.make_folder(attempt.job)
            _build_all(todo, pool, progress)
            for batch in in_batches(todo):
                for attempt in batch:  # one by one: scoring takes every core
                    score = partial(prepare.score, baseline=attempts[attempt.job.baseline])
                    _advance(attempt, score, prepare.profile)
                    outcome = attempt.error.status if attempt.error else "ready"
                    progress.done(attempt.job.name, outcome)
                unfinished = {a.job.baseline for a in batch if not (a.kept or a.error)}
                measure([a for a in batch if a.job.baseline in unfinished], progress)
                for attempt in batch:
                    attempt.conclude(attempts[attempt.job.baseline])


def _build_all(attempts: Sequence[Attempt], pool: ThreadPool, progress: Progress) -> None:
    """Builds each distinct artifact first, so that no job takes a thread only to wait for one."""
    firsts = {attempt.step and attempt.step.digest: attempt for attempt in attempts[::-1]}
    leaders = [a for a in attempts if firsts[a.step and a.step.digest] is a]
    for attempt in pool.imap(lambda leader: _advance(leader, prepare.build), leaders):
        if not attempt.error:
            progress.done(attempt.job.name, "built")
    for attempt in attempts:
        if attempt.step and (twin := firsts[attempt.step.digest]) is not attempt:
            attempt.error = twin.error
            _advance(attempt, partial(prepare.build, twin=twin))
    sharing: dict[object, list[Attempt]] = defaultdict(list)
    for attempt in attempts:
        if not attempt.error:
            job = attempt.job
            held_to = job.manifest.reference, job.lossy, job.gears
            sharing[attempt.session_key, digest(held_to)].append(attempt)
    pool.map(prepare.check, sharing.values(), chunksize=1)


def _advance(attempt: Attempt, *stages: Callable[[Attempt], None]) -> Attempt:
    for stage in stages:
        if not attempt.error:
            with attempt.guarded():
                stage(attempt)
    return attempt


def _at_once(jobs: Sequence[Job]) -> int:
    sources = {job.request.source.all_files for job in jobs}
    largest = max(sum(file.stat().st_size for file in files) for files in sources)
    room = int(usable_memory() // (_MEMORY_FOR_A_BUILD * largest))
    return max(1, min(_MOST_AT_ONCE, usable_cpus(), room))
