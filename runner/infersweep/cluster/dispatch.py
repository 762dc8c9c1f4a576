"""Hands out a ticket for each unfinished job, and sees that each ends with a result."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

from omegaconf import DictConfig

from infersweep.attempt import bare_result
from infersweep.cluster.baselines import collect_baseline
from infersweep.cluster.launcher import launch
from infersweep.cluster.node import Ticket, read_ticket, serve
from infersweep.errors import InputError, without_secrets
from infersweep.machine import locked
from infersweep.plan import Job
from infersweep.prepare import write_manifest
from infersweep.progress import Progress
from infersweep.result import is_timed, read_result, write_result

LOGS = "launcher"


def dispatch(jobs: Sequence[Job], hydra: DictConfig, progress: Progress) -> None:
    """`hydra` is that part of the sweep's config, which names the launcher."""
    _collect(jobs)  # what nodes finished after an earlier run had stopped
    by_name, untimed = {job.name: job for job in jobs}, [j for j in jobs if not is_timed(j.folder)]
    served = {job.baseline for job in untimed if job.name != job.baseline}
    todo = [job for job in untimed if job.name not in served]
    if len(untimed) < len(jobs):
        progress.done(f"{len(jobs) - len(untimed)} jobs", "kept from before")
    (tickets := jobs[0].manifest.output_dir / LOGS / f"tickets-{uuid4().hex}").mkdir(parents=True)
    paths = {job: tickets / f"{number}.json" for number, job in enumerate(todo)}
    try:
        for job, path in paths.items():
            baseline = by_name[job.baseline].order
            Ticket(order=job.order, baseline=baseline, working_folder=Path.cwd()).save(path)
        with _reporting([*paths.values()], progress):
            complaint = _launch_all([*paths.values()], hydra, progress)
            for job in todo:
                with locked(job.folder):  # a node that is still at work holds it
                    pass
    finally:
        ended = {job: read_ticket(path) for job, path in paths.items() if path.exists()}
        shutil.rmtree(tickets, ignore_errors=True)  # so that jobs still in a queue do nothing
        _collect(jobs)
    for job, ticket in ended.items():
        if (ticket.error or not ticket.done) and not is_timed(job.folder):
            died = f"Its worker on {ticket.host} died." if ticket.host else "No node took it up."
            reason = f"On {ticket.host}: {ticket.error}" if ticket.error else f"{died} {complaint}"
            _fail(job, by_name[job.baseline], reason.strip(), ticket.host)


def _launch_all(paths: list[Path], hydra: DictConfig, progress: Progress) -> str:
    """A launcher gives up at its first dead worker, so tickets not yet taken are launched again."""
    waiting, complaint = paths, ""
    while waiting:
        progress.done(f"{len(waiting)} jobs", "launched")
        tickets = waiting[0].parent
        try:
            launch(hydra, partial(serve, tickets), [path.stem for path in waiting], tickets.parent)
        except Exception as error:
            said = without_secrets(" ".join(str(error).split()))[:300]
            complaint = f"The launcher said: {said}"
        else:
            break
        before, waiting = waiting, [path for path in waiting if not read_ticket(path).host]
        if waiting == paths:
            raise InputError(f"No job started. {complaint}")
        if waiting == before:
            break
    return complaint


@contextmanager
def _reporting(paths: Sequence[Path], progress: Progress) -> Iterator[None]:
    """A launcher is silent until its last job has ended."""
    stop, pending = threading.Event(), dict.fromkeys(paths, 0)

    def watch() -> None:
        is_last = False
        while pending and not is_last:
            is_last = stop.wait(1)
            for path, seen in list(pending.items()):
                if (changed := path.stat().st_ino) != seen:
                    pending[path], ticket = changed, read_ticket(path)
                    if ticket.done:
                        del pending[path]
                        result = None if ticket.error else read_result(ticket.folder)
                        status = result.status if result else "failed"
                        progress.done(ticket.order.name, f"{status} on {ticket.host}")
            progress.show("cluster", "jobs done", len(paths) - len(pending), len(paths))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _collect(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.name != job.baseline and job.folder.exists():
            with suppress(BlockingIOError), locked(job.folder, wait=False):
                collect_baseline(job.folder)


def _fail(job: Job, baseline: Job, reason: str, host: str) -> None:
    """It joins its baseline's cohort, since no node said where it belongs."""
    known = read_result(baseline.folder)
    for one in dict.fromkeys([job] if known else [baseline, job]):
        write_manifest(one)
        cohort = known.cohort if known else one.cohort
        failed = bare_result(one).replace(reason=reason, cohort=cohort, host=host)
        write_result(one.folder, failed)
