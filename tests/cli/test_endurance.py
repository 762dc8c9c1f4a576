"""Kills, crowds and sizes, with the real command and a real store."""

import contextlib
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from subprocess import PIPE, STDOUT

import numpy as np
import onnx
import pytest

import infersweep
from infersweep.results.records import read_results
from support.commands import COMMAND
from support.tiny_models import graph

pytestmark = pytest.mark.real


def command(models, *more):
    sweep = "input_shape=1x32,2x32", "quantization=none,dynamic_int8", "measure.seconds=0.1"
    return [*COMMAND, f"model.source={models}/dense.onnx", *sweep, *more]


def workers_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process] * ((process / "cwd").resolve(strict=True) == folder)
    return found


def measured(folder):
    return (
        {r.job: r.metrics for r in read_results(folder)} if (folder / "sweep.json").exists() else {}
    )


def test_killed_at_any_moment_the_same_command_finishes(logged, models, tmp_path):
    def words(name):
        places = (
            f"output_dir={name}",
            f"cache_dir={name}-cache",
            f"mlflow.tracking_uri=sqlite:///{name}.db",
        )
        return command(models, *places)

    start = time.monotonic()
    subprocess.run(words("whole"), cwd=tmp_path, check=True)
    seconds, chance = time.monotonic() - start, random.Random(0)
    for number in range(int(os.environ.get("INFERSWEEP_TEST_KILLS", 2))):
        with subprocess.Popen(words(name := f"run{number}"), cwd=tmp_path) as process:
            time.sleep(seconds * chance.random() ** 0.5)  # late moments have more to lose
            process.kill()
        finished = measured(tmp_path / name)
        subprocess.run(words(name), cwd=tmp_path, check=True)
        assert measured(tmp_path / name).keys() == measured(tmp_path / "whole").keys()
        assert measured(tmp_path / name) | finished == measured(tmp_path / name)
        runs = logged(f"sqlite:///{tmp_path}/{name}.db", "infersweep")
        assert [run.info.status for run in runs] == ["FINISHED"] * 5
        assert workers_in(tmp_path) == []


def test_eight_sweeps_meet_a_new_store_and_a_new_cache(logged, models, tmp_path):
    words = command(models, "cache_dir=cache", "input_shape=1x32", "quantization=none")
    crowd = [subprocess.Popen(words, cwd=tmp_path) for _ in range(8)]
    assert [process.wait() for process in crowd] == [0] * 8
    assert len(logged(f"sqlite:///{tmp_path}/mlflow.db", "infersweep")) == 16


def test_a_sigterm_while_logging_leaves_no_run_running(logged, models, tmp_path, cache_dir):
    shapes = "input_shape=" + ",".join(f"{n}x32" for n in range(1, 9))
    words = command(models, f"cache_dir={cache_dir}", shapes, f"model.name={'m' * 10_000}")
    with subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and len(list(tmp_path.glob("mlruns/*/*"))) < 2:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
    runs = logged(f"sqlite:///{tmp_path}/mlflow.db", "infersweep")
    assert [run.info.status for run in runs] == ["FINISHED"] * 17
    assert all(
        "m" * 10_000 in path.read_text() for path in tmp_path.glob("mlruns/**/manifest.yaml")
    )


@pytest.mark.slow
def test_a_locked_store_loses_nothing(logged, models, tmp_path, cache_dir):
    words = command(models, f"cache_dir={cache_dir}")
    subprocess.run(words, cwd=tmp_path, check=True)
    with contextlib.closing(sqlite3.connect(tmp_path / "mlflow.db")) as holder:
        holder.execute("BEGIN IMMEDIATE")
        done = subprocess.run(
            [*words, "output_dir=out"], cwd=tmp_path, capture_output=True, text=True
        )
    assert "MLflow failed" in done.stderr
    assert len(read_results(tmp_path / "out")) == 4
    subprocess.run([*words, "output_dir=out"], cwd=tmp_path, check=True)
    assert len(logged(f"sqlite:///{tmp_path}/mlflow.db", "infersweep")) == 10


def test_a_downloaded_model_costs_one_look_up_and_none_offline(models, tmp_path, cache_dir):
    commit, requests = "0" * 40, []
    home = tmp_path / "hub/models--owner--tiny"
    files = os.listdir(shutil.copytree(models / "classifier", home / "snapshots" / commit))  # noqa: PTH208
    about = {"id": "owner/tiny", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
    tree = [{"type": "file", "path": name, "size": 1, "oid": commit} for name in files]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(tree if "/tree/" in self.path else about).encode())

        do_HEAD = do_GET  # noqa: N815

    (tmp_path / "a.tsv").write_text("text\ngood")
    sweep = "model.source=owner/tiny", "input_shape=1x8,1x16", "dataset.path=a.tsv"
    words = [*COMMAND, *sweep, "measure.seconds=0.02", f"cache_dir={cache_dir}"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(home.parent),
        }
        for offline in "01":
            subprocess.run(
                words, cwd=tmp_path, check=True, env=os.environ | env | {"HF_HUB_OFFLINE": offline}
            )
        server.shutdown()
    assert len([path for path in requests if "/tree/" not in path]) == 1
    assert len(requests) <= 2  # the Hub's client lists a commit's files once, and keeps the list


def test_threads_default_to_the_cpus_that_the_process_may_use(models, tmp_path, cache_dir):
    words = command(models, f"cache_dir={cache_dir}", "output_dir=out")
    one = {min(os.sched_getaffinity(0))}
    subprocess.run(words, cwd=tmp_path, check=True, preexec_fn=lambda: os.sched_setaffinity(0, one))
    assert {result.cohort.threads for result in read_results(tmp_path / "out")} == {1}


@pytest.mark.slow
def test_a_model_over_2_gb(sweep, tmp_path):
    layers = "\n".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(33))
    model = graph(f"(float[1, 4096] h0) => (float[1, 4096] h33) {{ {layers} }}")
    random = np.random.default_rng(0)
    for n in range(33):
        weights = (random.random((4096, 4096), np.float32) - 0.5) / 18
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    del model
    assert infersweep.inspect(tmp_path / "m.onnx").size_mb == pytest.approx(2215, abs=1)
    overrides = f"model.source={tmp_path}/m.onnx", f"cache_dir={tmp_path}/cache"
    plain, quantized = sweep(*overrides, "quantization=dynamic_int8").values()
    assert (plain.status, quantized.status) == ("ok", "ok"), quantized.reason
    sizes = [result.metrics["model_size_mb"] for result in (plain, quantized)]
    assert sizes == pytest.approx([2215, 554], abs=2)
    assert quantized.metrics["output_cosine"] > 0.98


def test_six_sweeps_at_once_all_finish_and_none_is_silent(models, tmp_path):
    def longest_silence(number):
        words = command(models, "cache_dir=cache", f"output_dir={number}", "measure.seconds=1")
        with subprocess.Popen(words, cwd=tmp_path, stdout=PIPE, stderr=STDOUT) as process:
            heard = [time.monotonic(), *(time.monotonic() for _ in process.stdout)]
        assert process.returncode == 0
        return max(np.diff([*heard, time.monotonic()]))

    with ThreadPoolExecutor(6) as pool:
        assert max(pool.map(longest_silence, range(6))) < 30


def test_a_server_that_never_answers_holds_up_no_verdict_and_no_machine(models, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        uri = f"mlflow.tracking_uri=http://127.0.0.1:{server.getsockname()[1]}"
        words = command(models, "cache_dir=cache", uri)
        with subprocess.Popen(words, cwd=tmp_path, stdout=PIPE, stderr=PIPE, text=True) as process:
            assert any(line.startswith("Results: ") for line in process.stdout)
            time.sleep(2)
            assert not list(Path("/tmp/infersweep-turns").glob(f"*-{process.pid}-*"))
            assert process.poll() is None
            assert "MLflow failed" in process.stderr.read()
    assert process.returncode == 0
