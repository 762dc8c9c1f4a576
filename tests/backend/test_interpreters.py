"""Sessions in another interpreter. Here that is a second process of ours, which CI always has."""

import json
import os
import subprocess
import sys
import venv

import numpy as np
import pytest

import infersweep
from infersweep import shipping
from infersweep.serving.remote import RemoteError

OTHER = f"backend.python={sys.executable}"


@pytest.fixture
def dense(models):
    return f"model.source={models}/dense.onnx", "input_shape=4x32"


def other(results):
    (found,) = (result for result in results.values() if result.environment["interpreter"])
    return found


def test_it_is_checked_scored_and_shipped_like_any_job(sweep, models, tmp_path):
    (tmp_path / "dev.tsv").write_text("text\tlabel\ngood film\t1\nvery bad dull plot\t0\n")
    results = sweep(f"model.source={models}/classifier", f"dataset.path={tmp_path}/dev.tsv", OTHER)
    result = other(results)
    assert (result.status, result.metrics["agreement"]) == ("ok", 1)
    assert 0 < result.metrics["peak_memory_mb"] < 200
    expected = infersweep.load(job := tmp_path / "out" / result.job)("good film")
    shipping.export(job, tmp_path / "shipped")
    assert "onnxruntime==" in (tmp_path / "shipped/requirements-model.txt").read_text()
    assert "onnxruntime" not in (tmp_path / "shipped/requirements.txt").read_text()
    command = [sys.executable, tmp_path / "shipped/run.py", "good film"]
    assert json.loads(subprocess.check_output(command)) == expected
    moved = os.environ | {"INFERSWEEP_PYTHON": str(tmp_path / "gone")}
    done = subprocess.run(command, env=moved, capture_output=True, text=True)
    assert (done.returncode, "Set INFERSWEEP_PYTHON" in done.stderr) == (2, True)


def test_calls_are_timed_there_and_not_over_the_pipe(sweep, dense):
    results = sweep(*dense, OTHER, "measure.iterations=200", "measure.rounds=2", quick=False)
    ours = results["onnxruntime"].metrics["latency_min_ms"]
    assert other(results).metrics["latency_min_ms"] < 10 * ours  # a message costs far more


def test_a_crash_there_costs_one_row(sweep, dense):
    faulty = "backend=faulty", "backend.fault=picky", "input_shape=2x32"
    results = sweep(*dense, *faulty, OTHER)
    assert other(results).status == "failed"
    assert "crashed (Aborted)" in other(results).reason
    assert results["onnxruntime"].status == "ok"


def test_a_loaded_model_outlives_a_bad_input_and_reports_its_own_end(sweep, dense, tmp_path):
    predict = infersweep.load(tmp_path / "out" / other(sweep(*dense, OTHER)).job)
    with pytest.raises(RemoteError, match="INVALID_ARGUMENT"):
        predict.session.run({"x": np.ones((4, 31), np.float32)})
    assert predict({"x": np.ones((4, 32))})["y"].shape == (4, 16)
    predict.session.worker._process.kill()
    with pytest.raises(RemoteError, match="crashed"):
        predict({"x": np.ones((4, 32))})


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["backend=mindspore_lite"], "Run `make mindspore-env`"),
        (["backend=onnxruntime_training", "measure.scope=training_step"], "`make training-env`"),
        (["backend.python={tmp}/bare"], "lacks onnxruntime, numpy"),
        (["backend.python=/bin/true"], "no Python at /bin/true"),
        ([OTHER, "measure.scope=pipeline"], "another interpreter than the pipeline"),
        ([OTHER, "profile=true"], "cannot time its operators"),
    ],
)
def test_what_cannot_run_there_says_why(sweep, models, tmp_path, monkeypatch, overrides, reason):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    venv.create(tmp_path / "bare")
    results = sweep(
        f"model.source={models}/classifier", *(o.format(tmp=tmp_path) for o in overrides)
    )
    assert other(results).status == "unsupported"
    assert reason in other(results).reason
