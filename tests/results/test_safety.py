"""What is shipped is what was scored, users' files are left alone, and their data stays theirs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from infersweep import InputError, shipping
from infersweep.base import digests
from infersweep.cache import pruning
from infersweep.cli import main
from infersweep.plan import jobs as planning
from infersweep.plan.expansion import plan
from infersweep.report.comparison import compare
from infersweep.report.finish import finish
from infersweep.results.records import claimed
from support.commands import COMMAND
from support.results import COHORT, result
from support.tiny_models import graph


@pytest.fixture
def dense(models):
    return f"model.source={models}/dense.onnx", "input_shape=1x32"


@pytest.fixture
def namesakes(tmp_path):
    for seed, folder in enumerate("ab"):
        (tmp_path / folder).mkdir()
        text = "(float[1, 8] x) => (float[1, 8] y) { y = MatMul(x, w) }"
        onnx.save(graph(text, seed=seed, w=(8, 8)), tmp_path / folder / "net.onnx")
    return [f"{tmp_path}/{folder}/net.onnx" for folder in "ab"]


def test_a_changed_or_missing_artifact_is_never_shipped(sweep, dense, tmp_path):
    first = sweep(*dense)["onnxruntime"]
    sweep(*dense, folder="other")
    file = tmp_path / "out/onnxruntime/convert/model.onnx"
    original = file.read_bytes()
    file.write_bytes(b"the user's own")
    assert (tmp_path / "other/onnxruntime/convert/model.onnx").read_bytes() == original
    for attempt in (
        lambda: shipping.export(tmp_path / "out", tmp_path / "x"),
        lambda: sweep(*dense),
    ):
        with pytest.raises(InputError, match="was changed after it was scored"):
            attempt()
    assert (file.read_bytes(), (tmp_path / "x").exists()) == (b"the user's own", False)

    shutil.rmtree(file.parent)
    with pytest.raises(InputError, match="run its sweep again"):
        shipping.export(tmp_path / "out", tmp_path / "x")
    assert sweep(*dense)["onnxruntime"].metrics != first.metrics
    (file.parent / "notes.txt").touch()
    shipping.export(tmp_path / "out", tmp_path / "x")
    assert (tmp_path / "x/model.onnx").read_bytes() == original
    assert not (tmp_path / "x/notes.txt").exists()


def test_a_jobs_identity_covers_the_code(manifests, dense, monkeypatch):
    identities = {plan(manifests(*dense))[0].identity}
    for changed in ("infersweep", "infersweep_onnx", "infersweep_onnxruntime"):

        def other(name, changed=changed):
            return digests.digest_package(name) + "+" * (name == changed)

        monkeypatch.setattr(planning, "digest_package", other)
        identities.add(plan(manifests(*dense))[0].identity)
    assert len(identities) == 4


def test_a_model_that_is_saved_over_during_a_sweep_is_refused(manifests, namesakes):
    (job,) = plan(manifests(f"model.source={namesakes[0]}"))
    os.utime(shutil.copy(namesakes[1], namesakes[0]), (0, 0))
    with pytest.raises(InputError, match="changed during the sweep"):
        job.request.source.require_unchanged()


def test_unlike_things_get_unlike_names_in_a_grid_and_in_a_search(
    manifests, namesakes, models, tmp_path
):
    for folder in "ab":
        (tmp_path / folder / "dev.tsv").write_text(f"text\n{folder}")
    data = [f"{tmp_path}/{folder}/dev.tsv" for folder in "ab"]
    for key, values, name, *more in [
        ("model.source", namesakes, "net"),
        ("dataset.path", data, "dev.tsv", f"model.source={models}/classifier", "backend=pytorch"),
    ]:
        grid = plan(manifests(f"{key}={','.join(values)}", *more))
        trials = [plan(manifests(f"{key}={one}", *more), {key: values})[0] for one in values]
        for jobs in (grid, trials):
            assert [job.name.partition("-")[2] for job in jobs] == [f"a_{name}", f"b_{name}"]
            assert f"b/{name}" in (jobs[1].cohort.model, jobs[1].cohort.dataset)


def test_a_name_never_passes_to_another_job(tmp_path):
    with claimed(tmp_path, {"x": "one"}):
        pass
    with (
        pytest.raises(InputError, match="another sweep"),
        claimed(tmp_path, {"x": "2"}, True, True),
    ):
        pass


def jobs_of(*models):
    """Each is a name, a content and a latency."""
    return [
        result("base", ms, environment={"model": content}).replace(
            job=f"base{n}", cohort=COHORT.replace(model=name)
        )
        for n, (name, content, ms) in enumerate(models)
    ]


@pytest.mark.parametrize(
    ("old", "new", "verdicts"),
    [
        ([("a", "A", 5)], [("b", "B", 5)], ["same"]),
        ([("a", "A", 5)], [("b", "B", 1), ("a", "A2", 10)], ["slower", "new"]),
        ([("n", "A", 5), ("n", "B", 9)], [("n", "B", 9), ("n", "A", 5)], ["same"] * 2),
        ([("a", "A", 5), ("b", "B", 9)], [("a", "B", 9), ("b", "A", 5)], ["same"] * 2),
        ([("n", "A", 5), ("n", "B", 9)], [("n", "C", 5), ("n", "D", 9)], ["inconclusive"] * 2),
    ],
)
def test_compare_pairs_models_by_content_and_then_by_name(saved, tmp_path, old, new, verdicts):
    sweeps = (Path(saved(tmp_path / n, *jobs_of(*own))) for n, own in (("a", old), ("b", new)))
    found = [change.verdict.partition(":")[0] for change in compare(*sweeps)]
    assert found[: len(verdicts)] == verdicts


def test_compare_fails_a_job_that_now_misses_its_goal_and_refuses_a_bare_percentage(
    saved, tmp_path
):
    old = saved(tmp_path / "old", result("base", 10, meets_goal=True))
    new = saved(tmp_path / "new", result("base", 10, reason="Is 9 MB, over the goal of 8."))
    assert (main(["compare", old, old]), main(["compare", old, new])) == (0, 1)
    with pytest.raises(SystemExit, match="2"):
        main(["compare", old, new, "--max-slowdown", "50"])


@pytest.mark.real
def test_the_page_names_changed_examples_by_row_unless_asked(sweep, models, tmp_path):
    texts = [f"confidential {word} {n}" for n, word in enumerate(["good", "bad"] * 15)]
    (tmp_path / "dev.tsv").write_text("\n".join(["text", *texts]))
    swapped = "backend=damaged", "backend.fault=swap_0", "precision=fp16", "baseline=onnxruntime"
    sweep(f"model.source={models}/classifier", f"dataset.path={tmp_path}/dev.tsv", *swapped)
    (file,) = tmp_path.glob("out/damaged*/benchmark/changed.json")
    assert [one["input"] for one in json.loads(file.read_bytes())["examples"]] == texts
    shared = [*tmp_path.glob("out/*.*"), *tmp_path.glob("out/*/*.*")]  # all that MLflow gets
    assert not any("confidential" in path.read_text() for path in shared)
    assert "row 1, 2, 3," in (page := tmp_path / "out/report.html").read_text()
    finish(tmp_path / "out", with_examples=True)
    assert texts[0] in page.read_text()


@pytest.mark.parametrize(
    "slip",
    [
        "mlflow=http://ann:s3cret@host",
        "mlflow=http://ann:s3cret,more@host",
        "http://ann:s3cret@host",
        "timeout=http://ann:s3cret" + "x" * 90 + "@host",
        "backend=http://ann:s3cret@host",
        "experiment=https://ann:s3cret@host/mine.yaml",
        "mlflow.uri=http://ann:s3cret@host",
    ],
)
def test_a_slip_prints_no_password(slip, capsys):
    assert main([slip]) == 2
    assert "s3cret" not in str(capsys.readouterr())


def test_only_our_own_files_are_pruned_or_overwritten(sweep, dense, tmp_path):
    names = "searches/mine/a", "running/mine/a", f"steps/{'0' * 32}/a", "out/report.html"
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("mine")
    assert pruning.prune(tmp_path, 0, None) == []
    with pytest.raises(InputError, match=r"report\.html is in the way"):
        sweep(*dense)
    sweep(*dense, folder="other")
    assert main(["report", f"{tmp_path}/other", "--output", f"{tmp_path}/out"]) == 2
    assert [(tmp_path / name).read_text() for name in names] == ["mine"] * 4


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hydra/sweeper=basic", "timeout=range(1,999999999)"], "the limit is 10,000"),
        (["+hydra.job.env_set.OMP_NUM_THREADS=1"], "Set OMP_NUM_THREADS in the environment"),
    ],
)
def test_a_setting_of_hydras_is_honoured_or_refused(manifests, overrides, message):
    with pytest.raises(InputError, match=message):
        manifests(*overrides)


def test_a_missing_home_or_working_folder_is_named(manifests, dense, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    script = 'cd gone && rmdir ../gone && exec "$@"'
    command = ["sh", "-c", script, "sh", *COMMAND, *dense]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "working folder was deleted" in done.stderr) == (2, True)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(InputError, match="no home folder for the cache"):
        manifests(*dense)
    assert plan(manifests(*dense, f"cache_dir={tmp_path}", "backend=mindspore_lite"))


@pytest.mark.real
def test_an_export_goes_into_a_mount_under_a_read_only_parent(sweep, dense, tmp_path):
    sweep(*dense)
    script = """mkdir parent && mount -t tmpfs none parent && mkdir parent/volume &&
        mount -t tmpfs none parent/volume && mount -o remount,ro parent &&
        "$0" -m infersweep export out parent/volume && test -f parent/volume/run.py"""
    command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script, sys.executable]
    subprocess.run(command, cwd=tmp_path, check=True)
