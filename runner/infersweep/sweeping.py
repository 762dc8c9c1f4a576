"""A whole sweep: compose, run, finish."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from infersweep.compose import Batch, launch
from infersweep.errors import InputError
from infersweep.machine import locked
from infersweep.manifest import Manifest
from infersweep.progress import Progress
from infersweep.workers import Workers

if TYPE_CHECKING:
    from infersweep.judge import Verdict


@dataclass(frozen=True)
class Outcome:
    folder: Path
    verdicts: list["Verdict"]
    interrupted: bool
    tracking_error: str
    models: Sequence[str]
    """Their addresses in MLflow."""


def run_sweep(overrides: Sequence[str]) -> Outcome:
    dated = Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")
    stop: BaseException | None = None
    with Workers() as trackers:
        trackers.preload("mlflow", "infersweep.tracking")  # beside our own imports
        try:
            with Progress() as progress, Workers() as workers:
                runner = _Runner(workers, trackers, progress)
                launch(overrides, dated, runner.run)
        # SystemExit is how Ray answers SIGTERM.
        except (KeyboardInterrupt, SystemExit, InputError, OSError) as error:
            if not runner.started:
                raise
            stop = error  # what has finished is still judged and logged

        from infersweep.finish import Tracked, finish, track

        folder, store = runner.started[0].output_dir, runner.started[0].mlflow

        def conclude(whole: bool) -> tuple[list["Verdict"], Tracked]:
            with locked(folder):
                if not (verdicts := finish(folder)):
                    return verdicts, Tracked()
                return verdicts, track(store, trackers, folder, verdicts, whole)

        try:
            verdicts, tracked = conclude(whole=stop is None)
        except KeyboardInterrupt:  # runs would stay RUNNING; a second interruption does leave
            verdicts, tracked = conclude(whole=stop is None)
    if isinstance(stop, Exception):
        raise stop
    return Outcome(folder, verdicts, stop is not None, *tracked)


@dataclass
class _Runner:
    workers: Workers
    trackers: Workers
    """Apart, since they must outlive an interruption."""
    progress: Progress
    started: list[Manifest] = field(default_factory=list)

    def run(self, batch: Batch) -> list[float]:
        """Gives what a sweeper such as Optuna's minimises, for each manifest."""
        # Here, so that a wrong key is refused before SciPy and the tasks are imported.
        from infersweep.finish import check_store
        from infersweep.judge import cost
        from infersweep.plan import plan
        from infersweep.result import read_result
        from infersweep.run import claim_for, run

        jobs = plan(batch.manifests, batch.searched_keys, elsewhere=bool(batch.elsewhere))
        first = batch.manifests[0]

        def open_store() -> None:
            if not self.started and (problem := check_store(first.mlflow, self.trackers)):
                self.progress.done("MLflow is out of reach, so results go to disk first", problem)

        @contextmanager
        def claim() -> Iterator[None]:
            with claim_for(jobs, is_part=bool(batch.searched_keys), continues=bool(self.started)):
                self.started.append(first)
                yield

        if batch.elsewhere:
            from infersweep.cluster.dispatch import LOGS, dispatch
            from infersweep.cluster.launcher import launcher_for

            open_store()
            with launcher_for(batch.elsewhere, first.output_dir / LOGS) as launcher, claim():
                dispatch(jobs, launcher, self.progress)
        else:
            run(jobs, self.workers, self.progress, claim(), also_check=open_store)
        return [
            min(cost(read_result(job.folder)) for job in jobs if number in job.order.requested_by)
            for number in range(len(batch.manifests) if batch.searched_keys else 0)
        ]
