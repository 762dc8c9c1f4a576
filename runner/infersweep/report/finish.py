"""Finishes a sweep from its files: the verdict, results.csv, the page and MLflow."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from infersweep.base.files import write_table
from infersweep.errors import JobError, TimedOutError, without_secrets
from infersweep.manifest import Mlflow
from infersweep.report.page import write_page
from infersweep.report.table import rows
from infersweep.results.records import PAGE, TABLE, read_results, write_result
from infersweep.results.verdict import Verdict, judge
from infersweep.workers.pool import Call, Unimported, Workers

if TYPE_CHECKING:
    from infersweep.report import mlflow_store
else:  # importing MLflow takes seconds, so only its worker does
    mlflow_store = Unimported("infersweep.report.mlflow_store")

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
    """Says why the store is unreachable, if it is. Raises InputError if logging can never work."""
    call = Call.of("mlflow", mlflow_store.check_experiment, store=store)
    return _ask(call, workers, _SECONDS_TO_CHECK).error


def track(
    store: Mlflow, workers: Workers, folder: Path, verdicts: list[Verdict], whole: bool
) -> Tracked:
    """Logs to MLflow. If that fails, the results are still on disk."""
    log = mlflow_store.log_sweep
    call = Call.of("mlflow", log, store=store, folder=folder, verdicts=verdicts, whole=whole)
    return _ask(call, workers, _SECONDS_TO_LOG)


def _ask(call: Call[list[str]], workers: Workers, seconds: float) -> Tracked:
    try:
        reply = workers.call(replace(call, takes_turn=False), Path(os.devnull), seconds)
        return Tracked(models=reply.value)
    except TimedOutError:
        return Tracked(f"The store did not answer in {seconds:g} s.")
    except JobError as error:
        return Tracked(without_secrets(str(error)))
