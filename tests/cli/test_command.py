"""The installed command, with a real MLflow store."""

import csv
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient

from infersweep.base.turns import using_machine
from infersweep.workers.pool import Call
from support.commands import COMMAND


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def arguments(models, cache_dir, store, request):
    return [
        *(f"model.source={models}/dense.onnx", "input_shape=4x32", "measure.seconds=0.05"),
        *(f"cache_dir={cache_dir}", "output_dir=out", f"mlflow.tracking_uri={store}"),
        f"mlflow.experiment={request.node.originalname}",
    ]


def test_mlflow_holds_the_numbers_of_the_csv_once(
    command, logged, tmp_path, arguments, store, request
):
    for _ in range(2):
        done = command(tmp_path, *arguments, "quantization=dynamic_int8", MLFLOW_RUN_ID="stray")
        assert done.returncode == 0, done.stderr
    assert "Use onnxruntime:" in done.stdout
    parent, *children = logged(store, request.node.name)
    with (tmp_path / "out/results.csv").open() as file:
        rows = {row["job"]: row for row in csv.DictReader(file)}
    assert sorted(child.info.run_name for child in children) == sorted(rows)
    for child in children:
        row = rows[child.info.run_name]
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.data.metrics == {name: float(row[name]) for name in child.data.metrics}
        assert {"latency_p50_ms", "speedup", "model_size_mb"} < child.data.metrics.keys()
        assert child.data.params["quantization"] == row["quantization"]
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}


@pytest.mark.parametrize("override", ["bakend=tvm", "dataset.path=gone.csv", "input_shape=4x31"])
def test_bad_input_exits_2_with_one_line_and_leaves_nothing(command, tmp_path, arguments, override):
    done = command(tmp_path, *arguments, override)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert not list(tmp_path.iterdir())


def test_a_deleted_experiment_is_refused_before_any_build(
    command, tmp_path, arguments, store, request
):
    client = MlflowClient(store)
    client.delete_experiment(client.create_experiment(request.node.name))
    done = command(tmp_path, *arguments)
    assert done.returncode == 2
    assert "was deleted" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_command(is_running, tmp_path, arguments, stop):
    command = [*COMMAND, *arguments, "backend=faulty", "backend.fault=hang"]
    pids = tmp_path / "out/faulty-fault_hang/pids"
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (pids.exists() and pids.read_text()):
            time.sleep(0.05)
        process.send_signal(stop)
    assert process.returncode == (130 if stop == signal.SIGTERM else -stop)
    deadline = time.monotonic() + 10
    while any(map(is_running, pids.read_text().split())):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.real
def test_with_the_server_down_results_are_kept_and_no_secret_is(
    command, logged, tmp_path, arguments, store, request
):
    with socket.socket() as reserved:  # bound and not listening, so it refuses
        reserved.bind(("127.0.0.1", 0))
        uri = f"http://me:s3cret@127.0.0.1:{reserved.getsockname()[1]}"
        secrets = {"HF_TOKEN": "s3cret", "MLFLOW_TRACKING_TOKEN": "s3cret"}
        down = command(
            tmp_path,
            *arguments,
            f"mlflow.tracking_uri='{uri}'",
            MLFLOW_HTTP_REQUEST_MAX_RETRIES="0",
            **secrets,
        )
    assert (down.returncode, "MLflow failed" in down.stderr) == (0, True)
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"s3cret" in text for text in [*files, (down.stdout + down.stderr).encode()])
    before = (tmp_path / "out/results.csv").read_bytes()
    assert command(tmp_path, *arguments, f"model.name={'m' * 10_000}").returncode == 2
    assert command(tmp_path, *arguments).returncode == 0
    assert (tmp_path / "out/results.csv").read_bytes() == before
    assert len(logged(store, request.node.name)) == 2


def test_the_parent_imports_no_runtime(tmp_path, arguments):
    script = (
        "import sys; from infersweep.cli import main; status = main();"
        "heavy = {'torch', 'tvm', 'onnxruntime', 'openvino', 'transformers', 'mlflow'};"
        "print(status, heavy & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, *arguments, "backend=tvm"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("0 set()\n")


def test_no_worker_runs_while_another_process_times(workers, tmp_path):
    call = Call("onnx", "time:monotonic", {})
    with ThreadPoolExecutor() as pool:
        with using_machine(alone=True):
            reply = pool.submit(workers.call, call, tmp_path / "log", 60)
            time.sleep(0.5)
            released = time.monotonic()
        assert reply.result().value > released


def test_help_lists_installed_backends_and_keys(command, tmp_path):
    done = command(tmp_path, "--help")
    ours = "mindspore_lite, onnxruntime, onnxruntime_training, openvino, pytorch, tvm"
    assert f"faulty, geared, {ours}" in done.stdout
    assert "min_retention: 0.99" in done.stdout
