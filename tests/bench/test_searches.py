"""quantization=auto, the contenders, and Optuna."""

import csv
import random
import subprocess

import numpy as np
import onnx
import pytest
import yaml

from infersweep.plan.expansion import plan
from infersweep.results.records import read_results
from infersweep.serving.classes import softmax
from infersweep.tasks.metrics import moved_probability
from support.commands import COMMAND
from support.tasks import sentences
from support.tiny_models import graph


@pytest.fixture
def outlier(tmp_path):
    """Of its four layers, `fragile` reads a value with one huge channel, which int8 ruins."""
    text = """(float[N, 512] x) => (float[N, 512] y) {
        [first] a = MatMul(x, w0) \n b = Add(a, spike) \n [fragile] c = MatMul(b, w1)
        [third] d = MatMul(c, w2) \n [last] y = MatMul(d, w3) }"""
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.standard_normal((512, 512), np.float32) / 23 for n in range(4)}
    weights["w1"][0] = 0
    onnx.save(graph(text, spike=np.eye(512, dtype="f")[0] * 500, **weights), tmp_path / "m.onnx")
    for folder in ("scored", "held_out"):
        (tmp_path / folder).mkdir()
        for number in range(4):
            np.savez(tmp_path / folder / f"{number}.npz", x=random.standard_normal((64, 512)))
    data = f"dataset.path={tmp_path}/scored", f"calibration.path={tmp_path}/held_out"
    return f"model.source={tmp_path}/m.onnx", *data


@pytest.mark.real
@pytest.mark.slow  # which recipes it goes on with depends on their speed
def test_auto_spares_the_fragile_layer_and_its_winner_rebuilds(sweep, outlier, tmp_path):
    results = sweep(*outlier, "quantization=auto")
    assert list(results) == ["onnxruntime", "onnxruntime-exact", "onnxruntime-exact-auto"]
    found, job = results["onnxruntime-exact-auto"], tmp_path / "out/onnxruntime-exact-auto"
    assert found.meets_goal
    assert yaml.safe_load((job / "winner.yaml").read_bytes())["quantization"]["keep_float"] == [
        "fragile"
    ]
    *_, rebuilt = sweep(f"experiment={job}/winner.yaml", folder="again").values()
    assert rebuilt.metrics["agreement"] == found.metrics["agreement"]
    assert rebuilt.metrics["model_size_mb"] == found.metrics["model_size_mb"]


@pytest.mark.real
def test_auto_names_the_nearest_miss(sweep, outlier, tmp_path):
    results = sweep(*outlier, "quantization=auto", "goal.min_retention=1", "quantization.budget=1")
    *_, found = results.values()
    assert (found.status, found.meets_goal) == ("ok", False)
    assert "The nearest miss is dynamic_int8" in found.notes[0]
    with (tmp_path / "out" / found.job / "convert/search.csv").open() as file:
        assert [row["chosen"] for row in csv.DictReader(file)].count("True") == 1


def test_the_scored_labels_cannot_reach_the_search(manifests, models, tmp_path):
    texts, keys = sentences(30), set()
    (tmp_path / "held_out.tsv").write_text("\n".join(["text", *texts[10:]]))
    for seed in range(2):
        labels = random.Random(seed).choices("01", k=10)
        rows = map("\t".join, zip(texts, labels, strict=False))
        (tmp_path / "scored.tsv").write_text("\n".join(["text\tlabel", *rows]))
        data = f"dataset.path={tmp_path}/scored.tsv", f"calibration.path={tmp_path}/held_out.tsv"
        *_, job = plan(manifests(f"model.source={models}/classifier", "quantization=auto", *data))
        keys.add((job.examples.digest, job.backend.plan(job.request).digest))
    assert [len(set(column)) for column in zip(*keys, strict=True)] == [2, 1]


@pytest.mark.parametrize("noise", [0.2, 0.5])
def test_moved_probability_predicts_the_loss_of_a_calibrated_model(noise):
    random = np.random.default_rng(0)
    logits = random.normal(0, 3, (400_000, 2))
    exact, ours = softmax(logits), softmax(logits + random.normal(0, noise, logits.shape))
    lost = np.mean(exact.max(1) - exact[np.arange(len(exact)), ours.argmax(1)])
    assert moved_probability(ours, exact).mean() == pytest.approx(lost, rel=0.15)


def test_best_tries_every_backend_in_one_cohort(manifests, models, tmp_path):
    (tmp_path / "a.tsv").write_text("text\n" + "good " * 50)
    (tmp_path / "b.tsv").write_text("text\nbad")
    overrides = (
        "experiment=best",
        f"cache_dir={tmp_path}/cache",
        f"model.source={models}/classifier",
        f"dataset.path={tmp_path}/a.tsv",
    )
    jobs = {
        job.name: job for job in plan(manifests(*overrides, f"calibration.path={tmp_path}/b.tsv"))
    }
    wanted = {"pytorch-dynamic_int8", "onnxruntime-exact-auto", "openvino-static_int8", "tvm"}
    assert wanted < jobs.keys()
    assert {(job.baseline, job.cohort.scope) for job in jobs.values()} == {("pytorch", "pipeline")}
    assert [gear["input_ids"][1] for gear in jobs["tvm"].request.gears] == [16, 32, 48, 64]


@pytest.mark.real
def test_optuna_makes_one_sweep_with_one_verdict(logged, models, tmp_path, cache_dir):
    search = "hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.sampler.seed=0"
    space = "optimization=none,O1,O2,exact", "backend=faulty,onnxruntime"
    fixed = f"model.source={models}/dense.onnx", "input_shape=1x32", "measure.seconds=0.02"
    words = [*COMMAND, *search, *space, *fixed, f"cache_dir={cache_dir}", "output_dir=out"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("Use ")) == (0, 1), done.stderr
    results = read_results(tmp_path / "out")
    assert len(results) > 2
    assert sum(result.recommended for result in results) == 1
    assert len(logged(f"sqlite:///{tmp_path}/mlflow.db", "infersweep")) == 1 + len(results)
