"""A whole sweep: compose, run, finish."""

import secrets
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from infersweep.compose import compose
from infersweep.judge import Verdict
from infersweep.progress import Progress
from infersweep.workers import Workers


@dataclass(frozen=True)
class Outcome:
    folder: Path
    verdicts: list[Verdict]
    interrupted: bool
    tracking_error: str


def run_sweep(overrides: Sequence[str]) -> Outcome:
    dated = Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}")
    manifests = compose(overrides, dated)
    folder, store = manifests[0].output_dir, manifests[0].mlflow

    # After composing, so that a wrong key is refused before SciPy and the tasks are imported.
    from infersweep.finish import check_store, finish, track
    from infersweep.run import run

    started, interrupted = threading.Event(), False
    with Workers() as trackers:

        def open_store() -> None:
            if problem := check_store(store, trackers):
                progress.done("MLflow is out of reach, so results go to disk first", problem)

        try:
            with Progress() as progress, Workers() as workers:
                run(manifests, workers, progress, also_check=open_store, on_start=started.set)
        except KeyboardInterrupt:
            if not started.is_set():
                raise
            interrupted = True
        verdicts = finish(folder)
        problem = track(store, trackers, folder, verdicts, not interrupted) if verdicts else ""
    return Outcome(folder, verdicts, interrupted, problem)
