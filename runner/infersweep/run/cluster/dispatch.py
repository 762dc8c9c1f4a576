"""Sends each unfinished job to a node, and sees that each ends with a result."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from uuid import uuid4

from infersweep.base.files import locked
from infersweep.base.progress import Progress
from infersweep.compose.launchers import Launcher
from infersweep.errors import InputError, in_brief, without_secrets
from infersweep.manifest import Mlflow
from infersweep.plan.catalog import Catalog
from infersweep.plan.jobs import Job
from infersweep.results import records
from infersweep.run.attempt import bare_result
from infersweep.run.cluster.baselines import collect_baseline
from infersweep.run.cluster.node import run_on_node
from infersweep.run.prepare import write_manifest

_NO_STORE = Mlflow(tracking_uri="none", experiment="none")


def dispatch(jobs: Sequence[Job], launcher: Launcher, progress: Progress) -> None:
    _collect(jobs)  # what nodes finished after an earlier run had stopped
    by_name = {job.name: job for job in jobs}
    untimed = [job for job in jobs if not records.can_be_kept(job.folder)]
    served = {job.baseline for job in untimed if job.name != job.baseline}
    todo, errors = [job for job in untimed if job.name not in served], dict[Job, str]()
    if len(untimed) < len(jobs):
        progress.done(f"{len(jobs) - len(untimed)} jobs", "kept from before")
    logs = jobs[0].manifest.output_dir / records.LAUNCHER_LOGS
    wanted_file, here = logs / f"running-{uuid4().hex}", Path.cwd()

    def send(job: Job) -> Job:
        own, baseline = _portable(job), _portable(by_name[job.baseline])
        try:
            launcher.run(partial(run_on_node, own, baseline, job.sources, here, wanted_file))
        except InputError as error:
            errors[job] = str(error)
        except Exception as error:
            said = in_brief(without_secrets(str(error)))
            errors[job] = f"Its worker died or did not start. The launcher said: {said}"
        return job

    logs.mkdir(exist_ok=True)
    wanted_file.touch()
    progress.done(f"{len(todo)} jobs", "launching")
    try:
        with ThreadPool(max(1, min(launcher.at_once, len(todo)))) as pool:
            for count, job in enumerate(pool.imap_unordered(send, todo), 1):
                result = None if job in errors else records.read_result(job.folder)
                progress.done(job.name, f"{result.status} on {result.host}" if result else "failed")
                progress.show("cluster", "jobs done", count, len(todo))
    finally:
        wanted_file.unlink(missing_ok=True)
        _collect(jobs)
    for job, reason in errors.items():
        if not records.is_timed(job.folder):
            _fail(job, by_name[job.baseline], reason)


def _portable(job: Job) -> Job:
    """Drops the data, which a node reads itself, and MLflow's address with its password."""
    return replace(job, manifest=job.manifest.replace(mlflow=_NO_STORE), catalog=Catalog())


def _collect(jobs: Sequence[Job]) -> None:
    for job in jobs:
        if job.name != job.baseline and job.folder.exists():
            with suppress(BlockingIOError), locked(job.folder, wait=False):
                collect_baseline(job.folder)


def _fail(job: Job, baseline: Job, reason: str) -> None:
    """Records a job as failed. No node reported its CPU, so it joins its baseline's cohort."""
    known = records.read_result(baseline.folder)
    for one in dict.fromkeys([job] if known else [baseline, job]):
        write_manifest(one)
        cohort = known.cohort if known else one.cohort
        records.save_measured(one.folder, bare_result(one).replace(reason=reason, cohort=cohort))
