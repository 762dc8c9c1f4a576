"""A shared MLflow server on loopback, with PostgreSQL behind it and artifacts served through it."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
import numpy as np
import pandas
import psutil
import pytest

import infersweep as api
from support.commands import COMMAND

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def database():
    folders = os.pathsep.join(
        [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    )
    if not (control := shutil.which("pg_ctl", path=folders)):
        pytest.fail("These tests need PostgreSQL: apt install postgresql")
    with TemporaryDirectory() as home:
        user = {"user": "postgres"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if user:
            shutil.chown(home, "postgres")

        def ask(*words):
            subprocess.run([control, "--silent", "-D", home, *words], cwd=home, check=True, **user)

        ask("init", "-o", "--username=mlflow --auth=trust --encoding=UTF8")
        ask("start", "--log", f"{home}/log", "-o", f"-k {home} -h ''")  # a private socket only
        yield f"postgresql+psycopg2://mlflow@/postgres?host={home}"
        ask("stop", "--mode=immediate")


class Server:
    def __init__(self, database, folder):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.uri, self.database, self.folder = f"http://127.0.0.1:{self.port}", database, folder

    def start(self):
        command = [
            *(sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1"),
            *("--port", str(self.port), "--workers", "2", "--backend-store-uri", self.database),
            *("--artifacts-destination", self.folder / "artifacts"),
        ]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.process = psutil.Popen(command, cwd=self.folder, env=env)
        while self.process.poll() is None:
            with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
                return
            time.sleep(0.2)
        pytest.fail("The MLflow server did not start.")

    def kill(self):
        family = [self.process, *self.process.children(recursive=True)]
        for process in family:
            process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def server(database, tmp_path_factory):
    running = Server(database, tmp_path_factory.mktemp("server"))
    running.start()
    yield running
    running.kill()


@pytest.fixture
def arguments(server, models, cache_dir, request):
    return [
        *(f"model.source={models}/dense.onnx", "input_shape=1x32", "measure.iterations=10"),
        *("measure.rounds=2", f"cache_dir={cache_dir}", f"mlflow.tracking_uri={server.uri}"),
        f"mlflow.experiment={request.node.name}",
    ]


def assert_logged_once(logged, server, experiment, folders):
    client, runs = mlflow.MlflowClient(server.uri), logged(server.uri, experiment)
    parents = {run.data.tags["output_dir"]: run for run in runs[: len(folders)]}
    assert {run.info.status for run in runs} == {"FINISHED"}
    expected = len(folders)
    for folder in folders:
        table, parent = pandas.read_csv(folder / "results.csv"), parents[str(folder)].info.run_id
        children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent]
        assert sorted(run.info.run_name for run in children) == sorted(table.job)
        assert "report.html" in [file.path for file in client.list_artifacts(parent)]
        for run in children:
            assert run.info.artifact_uri.startswith("mlflow-artifacts:")
            assert len(client.list_artifacts(run.info.run_id)) == 3
            assert len(client.get_metric_history(run.info.run_id, "speedup")) == 1
        expected += len(table)
    assert len(runs) == expected


def test_four_sweeps_at_once_log_every_run_once(logged, server, arguments, tmp_path, request):
    folders = [tmp_path / str(number) for number in range(4)]
    commands = ([*COMMAND, *arguments, "optimization=O1,O2", f"output_dir={f}"] for f in folders)
    sweeps = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    assert [sweep.wait() for sweep in sweeps] == [0] * 4
    assert_logged_once(logged, server, request.node.name, folders)


def test_a_server_that_stops_halfway_loses_nothing(
    command, logged, server, arguments, tmp_path, request
):
    overrides = *arguments, f"dynamic_dims={list(range(1, 31))}", "output_dir=out"
    uploads = len(list(server.folder.rglob("result.json")))
    with subprocess.Popen([*COMMAND, *overrides], cwd=tmp_path, stderr=subprocess.PIPE) as sweep:
        while sweep.poll() is None and len(list(server.folder.rglob("result.json"))) < uploads + 3:
            time.sleep(0.02)
        server.kill()
        said = sweep.stderr.read().decode()
    table = (tmp_path / "out/results.csv").read_bytes()
    server.start()
    assert (sweep.returncode, "MLflow failed" in said) == (0, True)
    assert 3 <= len(logged(server.uri, request.node.name)) < 31
    assert command(tmp_path, *overrides).returncode == 0
    assert (tmp_path / "out/results.csv").read_bytes() == table
    assert_logged_once(logged, server, request.node.name, [tmp_path / "out"])


def test_the_winner_is_a_model_that_pyfunc_runs(
    command, logged, server, arguments, models, tmp_path, request
):
    text = f"model.source={models}/classifier", "input_shape=1x16", "baseline=onnxruntime"
    for name, more in (("text", text), ("text", text), ("dense", ["baseline=tvm", "backend=tvm"])):
        done = command(tmp_path, *arguments, *more, "mlflow.log_model=true", f"output_dir={name}")
        assert (done.returncode, "MLflow failed" in done.stderr) == (0, False), done.stderr
        assert "MLflow model: models:/" in done.stdout
    runs = {run.info.run_name: run for run in logged(server.uri, request.node.name)}
    mlflow.set_tracking_uri(server.uri)
    try:
        assert len(mlflow.search_logged_models([runs["tvm"].info.experiment_id])) == 2
        classifier = mlflow.pyfunc.load_model(f"runs:/{runs['onnxruntime'].info.run_id}/model")
        dense = mlflow.pyfunc.load_model(runs["tvm"].data.tags["model_uri"])
    finally:
        mlflow.set_tracking_uri(None)
    texts, predict = ["good film", "notes.npz"], api.load(tmp_path / "text")
    expected = [predict.answer(text) for text in texts]
    assert classifier.predict(texts) == expected
    assert classifier.predict(pandas.DataFrame({"text": texts})) == expected
    named = {"passage": texts[1], "query": texts[0]}
    for pair in ([texts], named, [named], pandas.DataFrame([named])):
        assert classifier.predict(pair) == [predict(*texts)]
    with pytest.raises(ValueError, match="has no text"):
        classifier.predict([[texts[0], None]])
    x = np.ones((1, 32), np.float32)
    np.testing.assert_array_equal(
        dense.predict(x)["y"], api.load(tmp_path / "dense")({"x": x})["y"]
    )
