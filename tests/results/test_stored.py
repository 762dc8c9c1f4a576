"""What release 0.1.0 stored opens whole.

stored/format1.tar.xz was made by commit 2f10533 in /srv/stored: two sweeps, an export, tuning
records, an MLflow store, and the answers that it gave. Its pages lack their copy of Plotly.
"""

import json
import platform
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pandas
import pytest

import infersweep
from infersweep.cli import main
from infersweep.report.comparison import compare
from infersweep.report.joining import join
from infersweep.report.table import rows
from infersweep_tvm.tuning.records import read_trials

TEXTS = (
    *("model.source=text.onnx", "model.task=text-classification", "model.tokenizer=tokenizer"),
    *("model.labels=[no_,yes_]", "input_shape=1x8", "dataset.path=dev.tsv"),
)
TUNED = Path("tuned/tvm-mcpu_x86-64-v2-trials_4")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it was compiled for x86")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "support/format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_answers_as(job, answer):
    expected = json.loads(Path("answers.json").read_bytes())[job]
    assert answer == [one | {"score": pytest.approx(one["score"], rel=1e-3)} for one in expected]


@pytest.mark.parametrize("name", ["texts", "tuned"])
def test_a_sweep_gives_its_table_and_page_again(name):
    (verdict,), _ = join([Path(name)])
    table = pandas.read_csv(f"{name}/results.csv")
    for ours, theirs in zip(rows(verdict.results), table.to_dict("records"), strict=True):
        assert {
            key: value for key, value in ours.items() if value not in (None, "")
        } == pytest.approx({key: value for key, value in theirs.items() if not pandas.isna(value)})
    assert main(["report", name, "--examples"]) == 0
    assert ("bad not fine" in Path(name, "report.html").read_text()) == (name == "texts")


def test_its_jobs_answer_export_and_pair_with_new_ones(sweep):
    for job in ("texts/onnxruntime", "texts/openvino"):
        assert_answers_as(job, infersweep.load(job)("good film"))
    assert main(["export", "texts", "again"]) == 0
    answer = subprocess.check_output([sys.executable, "again/run.py", "good film"])
    assert_answers_as("texts/onnxruntime", json.loads(answer))
    sweep(*TEXTS, "measure.threads=2")
    change, *_ = compare(Path("texts"), Path("out"), max_slowdown=1e9)
    assert (change.new.job, change.regressed) == ("onnxruntime", False), change.verdict


def test_an_export_opens_with_its_own_code_and_with_ours():
    given = {"input_ids": np.array([[2, 5, 7, 3]]), "attention_mask": np.ones((1, 4), int)}
    (logits,) = onnxruntime.InferenceSession("export/model.onnx").run(None, given)
    predict = infersweep.load("export")
    np.testing.assert_array_equal(predict(given)["logits"], logits)
    own = subprocess.check_output([sys.executable, "export/run.py", "good film"])
    assert predict("good film") == json.loads(own)


@on_x86
def test_a_compiled_model_runs_and_its_records_apply(sweep):
    x = np.random.default_rng(0).standard_normal((8, 32), np.float32)
    (expected,) = onnxruntime.InferenceSession("dense.onnx").run(None, {"x": x})
    np.testing.assert_allclose(infersweep.load(TUNED)({"x": x})["y"], expected, atol=1e-4)
    records = TUNED / "convert/tuning.jsonl"
    assert len(read_trials(records)) == 4
    _, applied = sweep(
        f"experiment={TUNED}/manifest.yaml", "tuning.trials=0", f"tuning.records={records}"
    ).values()
    assert (applied.status, applied.metrics["kernels_tuned"]) == ("ok", 1)
    assert not any("fit no kernel" in note for note in applied.notes)


@pytest.mark.real
def test_the_store_keeps_its_runs_and_model_and_takes_more(command, logged, tmp_path, cache_dir):
    with closing(sqlite3.connect("mlflow.db")) as database, database:  # as after any move
        for table in ("experiments", "logged_models"):
            moved = "artifact_location = replace(artifact_location, '/srv/stored', ?)"
            database.execute(f"UPDATE {table} SET {moved}", [str(tmp_path)])
    store = f"sqlite:///{tmp_path}/mlflow.db"
    before = {run.info.run_id: run.data.metrics for run in logged(store, "infersweep")}
    done = command(tmp_path, *TEXTS, f"cache_dir={cache_dir}", "measure.seconds=0.05")
    assert (done.returncode, "MLflow failed" in done.stderr) == (0, False)
    after = {run.info.run_id: run.data.metrics for run in logged(store, "infersweep")}
    assert (len(before), len(after), after | before) == (8, 10, after)
    model = mlflow.pyfunc.load_model(str(next(tmp_path.glob("mlruns/*/models/*/artifacts"))))
    assert_answers_as("texts/onnxruntime", *model.predict(["good film"]))
