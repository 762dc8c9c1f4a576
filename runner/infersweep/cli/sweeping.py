"""Runs one sweep, from overrides to verdicts: compose, plan, run and finish."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from infersweep.base.files import locked, require_working_folder
from infersweep.base.progress import Progress
from infersweep.compose.manifests import Batch, launch
from infersweep.errors import InputError
from infersweep.manifest import Manifest
from infersweep.workers.pool import Workers

if TYPE_CHECKING:
    from infersweep.results.verdict import Verdict

T = TypeVar("T")


class Outcome(NamedTuple):
    folder: Path
    verdicts: list["Verdict"]
    interrupted: bool
    tracking_error: str
    models: Sequence[str]
    """The MLflow addresses of the models that were logged."""


def run_sweep(
    overrides: Sequence[str], announce: Callable[[Path, list["Verdict"]], None] | None = None
) -> Outcome:
    """`announce` gets the verdicts as soon as they are known, before MLflow does."""
    require_working_folder()
    dated = Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")
    stop: BaseException | None = None
    with Workers() as trackers:
        trackers.preload("mlflow", "infersweep.report.mlflow_store")  # beside our own imports
        try:
            with Progress() as progress, Workers() as workers:
                runner = _Runner(workers, trackers, progress)
                launch(overrides, dated, runner.run)
        # SystemExit is how Ray answers SIGTERM.
        except (KeyboardInterrupt, SystemExit, InputError, OSError) as error:
            if not runner.started:
                raise
            stop = error  # what has finished is still judged and logged

        from infersweep.report.finish import Tracked, check_store, finish, track

        first, tracked = runner.started[0], Tracked()
        folder, store = first.output_dir, first.mlflow

        def log() -> Tracked:
            with Progress() as progress, locked(folder):
                progress.show("MLflow", "logging")
                if runner.store_was_down and (problem := check_store(store, trackers)):
                    return Tracked(problem)
                return track(store, trackers, folder, verdicts, whole=stop is None)

        with locked(folder):
            verdicts = _despite_one_interruption(lambda: finish(folder, first.report.examples))
        if verdicts:
            try:
                if announce and not isinstance(stop, Exception):
                    _despite_one_interruption(lambda: announce(folder, verdicts))
            finally:  # even if nobody reads the output any more
                tracked = _despite_one_interruption(log)
    if isinstance(stop, Exception):
        raise stop
    return Outcome(folder, verdicts, stop is not None, *tracked)


def _despite_one_interruption(work: Callable[[], T]) -> T:
    """Retries after one Ctrl-C, so that MLflow's runs do not stay RUNNING. A second one exits."""
    try:
        return work()
    except KeyboardInterrupt:
        return work()


@dataclass
class _Runner:
    workers: Workers
    trackers: Workers
    """MLflow's workers. They are separate, since they must outlive an interruption."""
    progress: Progress
    started: list[Manifest] = field(default_factory=list)
    store_was_down: bool = False

    def run(self, batch: Batch) -> list[float]:
        """Gives what a sweeper such as Optuna's minimises, for each manifest."""
        # Here, so that a wrong key is refused before SciPy and the tasks are imported.
        from infersweep.plan.expansion import plan
        from infersweep.report.finish import check_store
        from infersweep.results.records import LAUNCHER_LOGS, read_result
        from infersweep.results.verdict import cost
        from infersweep.run.runner import claim_for, run

        jobs = plan(batch.manifests, batch.searched, elsewhere=bool(batch.elsewhere))
        first = batch.manifests[0]

        def open_store() -> None:
            if not self.started and (problem := check_store(first.mlflow, self.trackers)):
                self.store_was_down = True
                self.progress.done("MLflow is out of reach, so results go to disk first", problem)

        @contextmanager
        def claim() -> Iterator[None]:
            with claim_for(jobs, is_part=bool(batch.searched), continues=bool(self.started)):
                self.started.append(first)
                yield

        if batch.elsewhere:
            from infersweep.compose.launchers import launcher_for
            from infersweep.run.cluster.dispatch import dispatch

            open_store()
            logs = first.output_dir / LAUNCHER_LOGS
            with launcher_for(batch.elsewhere, logs) as launcher, claim():
                dispatch(jobs, launcher, self.progress)
        else:
            run(jobs, self.workers, self.progress, claim(), also_check=open_store)
        return [
            min(cost(read_result(job.folder)) for job in jobs if number in job.requested_by)
            for number in range(len(batch.manifests) if batch.searched else 0)
        ]
