"""Finishes a sweep from its files: the verdict, results.csv, the page and MLflow."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from infersweep.base.spreadsheet import write_table
from infersweep.errors import JobError, TimedOutError, without_secrets
from infersweep.manifest import Mlflow
from infersweep.report.page import write_page
from infersweep.report.table import rows
from infersweep.results.records import PAGE, TABLE, read_results, write_result
from infersweep.results.verdict import Verdict, judge, succeeded
from infersweep.workers.pool import Call, Workers

_SECONDS_TO_CHECK, _SECONDS_TO_LOG = 60, 900


def finish(folder: Path, with_examples: bool = False) -> list[Verdict]:
    verdicts = judge(read_results(folder))
    results = [result for verdict in verdicts for result in verdict.results]
    for result in results:
        write_result(folder / result.job, result)
    if results:
        write_table(folder / TABLE, rows(results))
        folders = {result.job: folder / result.job for result in results}
        write_page(folder / PAGE, verdicts, folders, with_examples)
    return verdicts


class Tracked(NamedTuple):
    error: str = ""
    models: Sequence[str] = ()


def check_store(store: Mlflow, workers: Workers) -> str:
    """Raises InputError if the sweep could never be logged. A store that is down may come back."""
    return _ask("check_experiment", store, workers, _SECONDS_TO_CHECK).error


def track(
    store: Mlflow, workers: Workers, folder: Path, verdicts: list[Verdict], whole: bool
) -> Tracked:
    """The results are on disk even if this fails."""
    status = "KILLED" if not whole else "FINISHED" if succeeded(verdicts) else "FAILED"
    more = {"verdicts": verdicts, "status": status, "with_models": store.log_model and whole}
    return _ask("log_sweep", store, workers, _SECONDS_TO_LOG, folder=folder, **more)


def _ask(function: str, store: Mlflow, workers: Workers, seconds: float, **more: Any) -> Tracked:
    arguments = {"uri": store.tracking_uri, "name": store.experiment, **more}
    call = Call("mlflow", f"infersweep.report.mlflow_store:{function}", arguments, takes_turn=False)
    try:
        return Tracked(models=workers.call(call, Path(os.devnull), seconds).value)
    except TimedOutError:
        return Tracked(f"The store did not answer in {seconds:g} s.")
    except JobError as error:
        return Tracked(without_secrets(str(error)))
