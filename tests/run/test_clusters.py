"""Sweeps through Hydra's other launchers."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pandas
import pytest

from infersweep import InputError
from infersweep.compose.manifests import compose
from infersweep.plan.expansion import plan
from infersweep.report.finish import finish
from infersweep.results.records import read_result, write_result
from infersweep.run.cluster.baselines import collect_baseline
from infersweep.run.cluster.node import run_on_node
from support.commands import COMMAND

SAME = ["job", "input_shape", "threads", "cpu", "status", "accuracy", "retention", "meets_goal"]


@pytest.fixture
def common(cache_dir):
    return [f"cache_dir={cache_dir}", "measure.iterations=10", "measure.rounds=2"]


def through(launcher, folder, *commands):
    """The exit status of each."""
    if launcher != "ray":
        return [subprocess.run(command, cwd=folder).returncode for command in commands]
    alone = ["unshare", "--net", "--map-root-user", sys.executable]
    script = Path(__file__).parents[1] / "support/ray_cluster.py"
    return json.loads(subprocess.check_output([*alone, script, json.dumps(commands)], cwd=folder))


@pytest.mark.real
@pytest.mark.parametrize("launcher", ["ray", "submitit_local"])
def test_twelve_jobs_give_the_default_launchers_rows(
    logged, launcher, tmp_path, models, common, sweep
):
    (tmp_path / "dev.tsv").write_text("text\tlabel\ngood film\t1\nvery bad plot\t0\nnot dull\t1\n")
    overrides = (
        *(f"model.source={models}/classifier", f"dataset.path={tmp_path}/dev.tsv"),
        *("backend=onnxruntime,tvm", "quantization=none,dynamic_int8", "baseline=onnxruntime"),
        "input_shape=1x8,1x16,1x32",
    )
    sweep(*overrides, folder="here")
    there = [*COMMAND, *common, *overrides, f"hydra/launcher={launcher}", "output_dir=there"]
    assert through(launcher, tmp_path, there) in ([0], [1])  # the tiny model only guesses
    expected, table = (
        pandas.read_csv(tmp_path / f"{name}/results.csv") for name in ("here", "there")
    )
    pandas.testing.assert_frame_equal(table[SAME], expected[SAME])
    assert (len(table), table.speedup.count(), table.host.count()) == (12, 12, 12)
    assert len(list(tmp_path.glob("there/*/benchmark/baseline_samples.json"))) == 9
    parent, *children = logged(f"sqlite:///{tmp_path}/mlflow.db", "infersweep")
    assert [child.data.tags["mlflow.parentRunId"] for child in children] == [
        parent.info.run_id
    ] * 12


@pytest.mark.real
@pytest.mark.parametrize("launcher", ["ray", "submitit_local"])
def test_a_dead_worker_is_a_failed_row_until_a_rerun(logged, launcher, tmp_path, models, common):
    command = [
        *(*COMMAND, *common, f"model.source={models}/dense.onnx", "input_shape=1x32"),
        *("backend=faulty", "backend.fault=node,none,slow", f"cache_dir={tmp_path}/cache"),
        *(f"hydra/launcher={launcher}", "output_dir=out"),
        *["+hydra.launcher.ray.remote.max_retries=0"] * (launcher == "ray"),
    ]
    mend = ["sh", "-c", "cp out/results.csv first.csv && touch mended"]
    assert through(launcher, tmp_path, command, mend, command) == [1, 0, 0]
    first, then = (pandas.read_csv(tmp_path / name) for name in ("first.csv", "out/results.csv"))
    assert (list(first.status), list(then.status)) == (["ok", "failed", "ok", "ok"], ["ok"] * 4)
    assert "died" in first.reason[1]
    assert first.latency_p50_ms.dropna().isin(then.latency_p50_ms).all()
    runs = logged(f"sqlite:///{tmp_path}/mlflow.db", "infersweep")
    assert [run.info.status for run in runs] == ["FINISHED"] * 5


@pytest.mark.real
def test_a_launcher_gets_no_secret_and_a_nodes_refusal_is_a_row(command, tmp_path, models, common):
    (tmp_path / "own.yaml").write_text("mlflow: {tracking_uri: 'sqlite:///m.db?timeout=5#s3cret'}")
    done = command(
        tmp_path,
        *(*common, "experiment=own.yaml", f"model.source={models}/dense.onnx", "input_shape=1x32"),
        *("hydra/launcher=submitit_local", "measure.threads=1,4096", "output_dir=o ut"),
        *("hydra.launcher.timeout_min='${measure.rounds}'", "hydra.job.env_copy=[TOKEN]"),
        TOKEN="it's s3cret",
    )
    assert done.returncode == 1, done.stderr
    table = pandas.read_csv(tmp_path / "o ut/results.csv")
    assert list(table.status) == ["ok", "failed"]
    assert "measure.threads=4096" in table.reason[1]
    files = [path for path in (tmp_path / "o ut").rglob("*") if path.is_file()]
    assert not any(b"s3cret" in path.read_bytes() for path in files)


def test_a_node_that_sees_another_disk_says_so(models, tmp_path):
    (job,) = plan(
        compose([f"model.source={models}/dense.onnx", "input_shape=1x32"], tmp_path), {}, True
    )
    wanted = tmp_path / "wanted"
    send = partial(run_on_node, job, job, "another model", tmp_path / "elsewhere", wanted)
    with pytest.raises(InputError, match="Choose a shared output_dir"):
        send(None)
    (tmp_path / "sweep.json").touch()
    send(None)  # its sweep has stopped
    assert not job.folder.exists()
    wanted.touch()
    with pytest.raises(InputError, match="not what the sweep planned with"):
        send(None)


def test_machines_of_one_kind_rank_by_speedup_and_another_kind_is_a_cohort(sweep, models, tmp_path):
    dense = f"model.source={models}/dense.onnx", "input_shape=1x32"
    results, out = sweep(*dense, "optimization=O1,O2,exact"), tmp_path / "out"
    baseline = results["onnxruntime"]
    machines = {"O1": ("a", "X", 1, 1.5), "O2": ("slow", "X", 9, 2), "exact": ("c", "Y", 1, 3)}
    for level, (host, cpu, ms, speedup) in machines.items():
        result, own = results[f"onnxruntime-{level}"], out / f"onnxruntime-{level}/baseline"
        where = {"host": host, "cohort": result.cohort.replace(cpu=cpu)}
        shutil.copytree(out / "onnxruntime", own)
        write_result(own, baseline.replace(**where))
        metrics = result.metrics | {"latency_p50_ms": ms, "speedup": speedup}
        write_result(own.parent, result.replace(**where, metrics=metrics))
    shutil.rmtree(out / "onnxruntime")
    for level in [*machines] * 2:
        collect_baseline(out / f"onnxruntime-{level}")
    first, second = finish(out)
    assert (first.winner.job, first.winner.baseline) == ("onnxruntime-O2", "onnxruntime")
    assert any("not their milliseconds" in caveat for caveat in first.caveats)
    assert (second.winner.job, second.winner.baseline) == ("onnxruntime-exact", "onnxruntime@2")
    assert read_result(out / "onnxruntime@2").cohort.cpu == "Y"
    assert "share of the baseline" in (out / "report.html").read_text()
