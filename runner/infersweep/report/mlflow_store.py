"""Writes a sweep to MLflow, from its files. It runs in a worker, and is safe to repeat."""

import hashlib
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import mlflow.store.tracking.sqlalchemy_store  # once in the fork server, and not in each call
import yaml
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from infersweep.base.digests import digest
from infersweep.base.turns import using_machine
from infersweep.errors import InputError
from infersweep.manifest import Mlflow, flatten
from infersweep.results.records import PAGE, RESULT, TABLE, Result, read_sweep
from infersweep.results.verdict import Verdict, succeeded

_MAX_VALUE = 5000  # MLflow's limit is higher; the artifact holds the whole manifest
_SWEEP, _JOB, _LOGGED = "infersweep.sweep", "infersweep.job", "infersweep.logged"
_MODEL, _LOADER = "model_uri", "infersweep_pyfunc_2"  # numbered, as a process imports it once


def open_experiment(store: Mlflow) -> tuple[Any, str]:
    uri, name = store.tracking_uri, store.experiment
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # the default waits for minutes
    # MLflow's first set-up of a database races. A server has done its own, and may never answer.
    is_server, kind = uri.startswith(("http", "databricks")), digest(uri.partition(":")[0])[:8]
    with nullcontext() if is_server else using_machine(f"store-{kind}", alone=True):
        _create_whole(uri)
        client = MlflowClient(uri)
        if not (experiment := client.get_experiment_by_name(name)):
            # Without this tag the UI opens on its view for LLM traces, not on the runs.
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                return client, client.create_experiment(name, tags=tags)
            except MlflowException:  # a sweep on another machine may have been quicker
                if not (experiment := client.get_experiment_by_name(name)):
                    raise
    if experiment.lifecycle_stage != "active":
        raise InputError(
            f"The MLflow experiment {name} was deleted, and MLflow keeps its name. Restore it, or "
            "choose another with mlflow.experiment=NAME."
        )
    return client, experiment.experiment_id


def _create_whole(uri: str) -> None:
    """Creates a SQLite store atomically, since a kill during MLflow's set-up would break it."""
    file = Path(uri.removeprefix("sqlite:///"))
    if uri.startswith("sqlite:///") and "?" not in uri and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.draft")
        for leftover in (draft, Path(f"{draft}-journal")):
            leftover.unlink(missing_ok=True)
        MlflowClient(f"sqlite:///{draft}").search_experiments()
        draft.rename(file)


def check_experiment(store: Mlflow) -> list[str]:
    """Checks that the experiment can be opened. It returns a list only to match `log_sweep`."""
    # A server that does not answer must not hold up the jobs.
    os.environ.update(MLFLOW_HTTP_REQUEST_TIMEOUT="10", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    open_experiment(store)
    return []


def log_sweep(store: Mlflow, folder: Path, verdicts: Sequence[Verdict], whole: bool) -> list[str]:
    """Gives the addresses of the models that it logged. A sweep that was stopped is not `whole`."""
    client, experiment = open_experiment(store)
    status = "KILLED" if not whole else "FINISHED" if succeeded(verdicts) else "FAILED"
    sweep = read_sweep(folder).id
    earlier: dict[str, Any] = {}
    token = None
    query = f"tags.`{_SWEEP}` = '{sweep}'"
    while page := client.search_runs([experiment], query, page_token=token):
        earlier |= {run.data.tags[_JOB]: run for run in page}
        if not (token := page.token):
            break

    def open_run(job: str, title: str, tags: Mapping[str, str]) -> Any:
        tags = {_SWEEP: sweep, _JOB: job, "mlflow.source.name": "infersweep", **tags}
        return earlier.get(job) or client.create_run(experiment, tags=tags, run_name=title)

    results = [result for verdict in verdicts for result in verdict.results]
    models = ", ".join(dict.fromkeys(result.cohort.model for result in results))
    parent = open_run(".", f"{models} {folder.name}"[:200], {}).info.run_id
    winners = []
    try:
        for result in results:
            run = open_run(result.job, result.job, {"mlflow.parentRunId": parent})
            _log_job(client, run, result, folder / result.job)
            if store.log_model and whole and result.recommended and result.serves:
                winners.append((run, folder / result.job))
        # MLflow renders the description as Markdown; indented, users' text stays text.
        lines = [f"    {line}" for v in verdicts for line in (v.advice, *v.caveats)]
        client.set_tag(parent, "mlflow.note.content", "\n".join(lines)[:_MAX_VALUE])
        client.set_tag(parent, "output_dir", str(folder))
        for file in (TABLE, PAGE):
            client.log_artifact(parent, folder / file)
    except BaseException:
        status = "FAILED"
        raise
    finally:
        client.set_terminated(parent, status)
    # Last, since a large upload may fail.
    return [_log_model(client, run, job) for run, job in winners]


def _log_job(client: Any, run: Any, result: Result, folder: Path) -> None:
    content = hashlib.sha256(result.model_dump_json().encode()).hexdigest()[:16]
    if run.data.tags.get(_LOGGED) == content:
        return
    run_id, now = run.info.run_id, int(time.time() * 1000)
    manifest = yaml.safe_load((folder / "manifest.yaml").read_bytes())
    manifest = {key: value for key, value in manifest.items() if key != "reference"}
    parameters = dict(flatten(manifest)) | result.settings()
    if result.status != "ok" and (result.host or not result.environment):
        for key in ("cpu", "threads", "measure.threads"):  # these cannot change once logged
            parameters.pop(key, None)
    tags = result.model_dump(include={"status", "reason", "meets_goal", "recommended"})
    tags |= {"host": result.host} if result.host else {}
    # The Compare page plots the first.
    values = result.metrics.model_dump()
    ordered = sorted(values.items(), key=lambda metric: metric[0] != "latency_p50_ms")
    metrics = [Metric(name, value, now, 0) for name, value in ordered]
    for name, points in result.curves.items():
        metrics += [Metric(name, value, now, step) for step, value in points]
    lasts = {metric.key: metric.value for metric in metrics}  # a second try must not repeat them
    status = "FINISHED" if result.status in ("ok", "unsupported") else "FAILED"
    new = [metric for metric in metrics if run.data.metrics.get(metric.key) != lasts[metric.key]]
    unlogged = {key: value for key, value in parameters.items() if key not in run.data.params}
    params = [Param(key, str(value)[:_MAX_VALUE]) for key, value in unlogged.items()]
    run_tags = [RunTag(key, str(value)[:_MAX_VALUE]) for key, value in tags.items()]
    try:
        client.log_batch(run_id, new, params, run_tags)
        for name in ("manifest.yaml", RESULT, "job.log"):
            client.log_artifact(run_id, folder / name)
        for table in folder.glob("profiling/*.csv"):
            client.log_artifact(run_id, table, "profiling")
    finally:
        client.set_terminated(run_id, status)
    client.set_tag(run_id, _LOGGED, content)


def _log_model(client: Any, run: Any, folder: Path) -> str:
    """Logs a job's export, for `mlflow.pyfunc.load_model("runs:/RUN_ID/model")`."""
    if _MODEL in run.data.tags:
        return str(run.data.tags[_MODEL])
    from infersweep import shipping  # most sweeps log no model

    mlflow.set_tracking_uri(client.tracking_uri)
    mlflow.set_experiment(experiment_id=run.info.experiment_id)
    with TemporaryDirectory(dir=folder) as scratch:
        shipping.export(folder, export := Path(scratch, "export"))
        loader = shutil.copy(export / "serving/pyfunc.py", Path(scratch, f"{_LOADER}.py"))
        logged = mlflow.models.Model.log(  # log_model() would reopen the run, and might fail it
            None,
            mlflow.pyfunc,
            name="model",
            run_id=run.info.run_id,
            loader_module=_LOADER,
            code_paths=[str(loader)],
            data_path=str(export),
            pip_requirements=str(export / "requirements.txt"),
        )
    client.set_tag(run.info.run_id, _MODEL, logged.model_uri)
    return str(logged.model_uri)
