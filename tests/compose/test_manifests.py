import pytest
from hypothesis import given
from hypothesis import strategies as st

from infersweep.compose.manifests import choices
from infersweep.errors import InputError
from infersweep.manifest import parse_shapes
from infersweep.plan.expansion import plan
from infersweep.serving.tensors import format_shapes


def test_commas_sweep_every_combination(manifests):
    swept = manifests("model=resnet50", "backend=pytorch,tvm", "optimization=none,O2")
    assert [(m.backend.name, m.optimization) for m in swept] == [
        ("pytorch", "none"),
        ("pytorch", "O2"),
        ("tvm", "none"),
        ("tvm", "O2"),
    ]


@pytest.mark.parametrize("name", sorted({*choices("experiment")} - {"optuna"}))
def test_every_shipped_experiment_composes(manifests, name):
    assert {m.mlflow.experiment for m in manifests(f"experiment={name}")} == {name}


def test_an_override_replaces_an_experiments_axis(manifests):
    assert {m.backend.name for m in manifests("experiment=demo", "backend=tvm")} == {"tvm"}


def test_a_users_manifest_may_name_groups_and_sweep(manifests, tmp_path):
    path = tmp_path / "my sweep.yml"
    text = "model: resnet50\nbackend: tvm\nhydra:\n  sweeper:\n    params:\n      timeout: 5,6\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    swept = manifests(f"experiment={path}", "goal.max_size_mb=9")
    assert [(m.model.name, m.backend.name, m.timeout, m.goal.max_size_mb) for m in swept] == [
        ("resnet50", "tvm", 5, 9),
        ("resnet50", "tvm", 6, 9),
    ]


def test_the_command_line_beats_a_files_mappings(manifests, tmp_path):
    text = "model: {source: x, name: mine}\nbackend: {name: tvm}\n"
    text += "quantization: {name: avx2, fused: true}"
    (path := tmp_path / "m.yaml").write_text(text)
    (own,) = manifests(f"experiment={path}")
    assert (own.model.name, own.backend.name, own.quantization.name) == ("mine", "tvm", "avx2")
    (other,) = manifests(
        f"experiment={path}", "model=resnet50", "backend=openvino", "quantization=arm64"
    )
    assert (other.model.source, other.backend.name) == ("microsoft/resnet-50", "openvino")
    assert (other.quantization.name, other.quantization.fused) == ("arm64", True)


def test_a_label_that_yaml_reads_as_a_boolean_stays_a_label(manifests, tmp_path):
    (tmp_path / "m.yaml").write_text("dataset:\n  labels: {TRUE: 1, FALSE: 0}")
    assert manifests(f"experiment={tmp_path}/m.yaml")[0].dataset.labels == {
        "True": "1",
        "False": "0",
    }


def test_a_presets_name_does_not_stick_to_another_source(manifests):
    assert {m.model.name for m in manifests("experiment=resnet50", "model.source=mine")} == {None}


def test_a_misspelt_key_in_a_users_manifest_is_refused(manifests, tmp_path):
    (tmp_path / "m.yaml").write_text("goal:\n  min_retension: 0.9\n")
    with pytest.raises(InputError, match=r"Did you mean goal\.min_retention"):
        manifests(f"experiment={tmp_path}/m.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("datset.path=x", "Did you mean dataset.path"),
        ("measure.secs=1", "Did you mean measure.seconds"),
        ("+colour=red", "colour is not a manifest key"),
        ("backend=onnxrt", "Did you mean onnxruntime"),
        ("quantization=int8", "no quantization named int8"),
        ("model=my/model", "model.source=my/model"),
        ("experiment=demo,resnet50", "infersweep experiment=resnet50"),
        ("experiment=nowhere.yaml", "Cannot read the manifest"),
        ("measure.seconds=-1", "measure.seconds cannot be -1"),
        ("goal.min_retention=99", "less than or equal to 1"),
        ("measure.iterations=2", "at least measure.rounds"),
        ("demo", "not key=value"),
        ("input_shape=data:1,3,224,224", "Write input_shape=data:1x3x224x224"),
        ("dynamic_dims=[1],[2],[3]", r"Write 'dynamic_dims=\[1,2,3\]'"),
        ("dynamic_dims=[1,64],[1,128]", r"Write 'dynamic_dims=\[\[1,64\],\[1,128\]\]'"),
        ("dynamic_dims=[[1],[1,2]]", "as many sizes"),
        (f"dynamic_dims={list(range(1, 102))}", "at most 100"),
        ("timeout=range(1,999999999)", "the limit is 10,000"),
        ("model.image.maen=1", "Did you mean model.image.mean"),
    ],
)
def test_a_wrong_key_or_value_is_named(manifests, override, message):
    with pytest.raises(InputError, match=message):
        manifests(override)


def test_a_path_needs_no_quotes(manifests):
    assert manifests("model.source=模型 (v2)")[0].model.source == "模型 (v2)"


def test_a_saved_manifest_holds_no_password(manifests):
    (manifest,) = manifests("mlflow.tracking_uri='postgresql://me:s3cret@db/runs?password=s3cret'")
    assert "s3cret" in manifest.mlflow.tracking_uri
    assert manifest.model_dump()["mlflow"]["tracking_uri"] == "postgresql://db/runs"


def test_jobs_that_do_not_differ_run_once_and_each_cohort_gets_a_baseline(manifests, models):
    jobs = plan(
        manifests(
            f"model.source={models}/classifier",
            "quantization=none,avx2",
            "quantization.per_channel=true,false",
            "input_shape=1x8,1x16",
        )
    )
    assert len(jobs) == 8
    assert {job.name for job in jobs if not job.requested_by} == {
        "pytorch-1x8",
        "pytorch-1x16",
    }
    assert {job.baseline for job in jobs if "1x8" in job.name} == {"pytorch-1x8"}
    assert "onnxruntime-avx2-per_channel_False-1x16" in {job.name for job in jobs}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.source={}/classifier", "input_shape=1x65"], "positions for 64 tokens"),
        (["model.source={}/classifier", "input_shape=1x3x8x8"], r"\[batch, length\]"),
        (["model.source={}/resnet", "input_shape=1x1x32x32"], r"\[batch, 3, height"),
        (["model.source={}/dense.onnx"], "input_shape=1x32"),
        (["model.source={}/dense.onnx", "input_shape=1x33"], r"x \[N, 32\]"),
        (["model.source={}/dense.onnx", "input_shape=z:1x32"], "no input z"),
        (["model.source={}/dense.onnx", "input_shape=999999999x32"], "the limit"),
        (["model.source={}/classifier/tokenizer.json"], "not an ONNX model"),
        (["model.source={}/absent.onnx"], "no file or folder"),
        (["model.source={}"], "name the file: model.source="),
        (["model.source={}/resnet", "baseline=pytorhc"], "Did you mean pytorch"),
        (["model.source={}/resnet", "measure.threads=9999"], "may use only"),
        (["model.source={}/resnet", "output_dir=a,b"], "one output_dir"),
        (["model.source={}/resnet", "quantization=static_int8"], "Give calibration.path"),
        (["model.source={}/dense.onnx", "dynamic_dims=[[1,2]]"], "does not fit"),
        (["model.source={}/dense.onnx", "measure.scope=pipeline"], "set model.task"),
        (["model.source={}/resnet", "contenders=true", "backend=tvm"], "Leave those out"),
        ([], "Name a model"),
    ],
)
def test_planning_refuses_what_cannot_work(manifests, models, overrides, message):
    with pytest.raises(InputError, match=message):
        plan(manifests(*(override.format(models) for override in overrides)))


@pytest.mark.parametrize(
    ("model", "overrides", "shapes"),
    [
        ("dense.onnx", ["dynamic_dims=[1,3]"], ["1x32", "3x32"]),
        ("classifier", ["dynamic_dims=[1,2]", "input_shape=1x9"], ["1x9", "2x9"]),
        ("classifier", ["dynamic_dims=[[1,8],[4,16]]"], ["1x8", "4x16"]),
        ("classifier", ["dynamic_dims=[8,16]", "input_shape=2x-1"], ["2x8", "2x16"]),
        ("classifier", ["input_shape=input_ids:3x7"], ["3x7"]),
        ("resnet", ["dynamic_dims=[[16,24]]"], ["1x3x16x24"]),
    ],
)
def test_each_gear_is_a_job_beside_its_own_baseline(manifests, models, model, overrides, shapes):
    jobs = plan(manifests(f"model.source={models}/{model}", "backend=tvm", *overrides))
    assert [job.cohort.input_shape for job in jobs] == [s for s in shapes for _ in range(2)]
    assert [len(job.request.gears) for job in jobs] == [1, len(shapes)] * len(shapes)


SHAPES = st.lists(st.integers(1, 50), max_size=4).map(tuple)


@given(st.dictionaries(st.from_regex(r"[a-z][a-z0-9:/._]*", fullmatch=True), SHAPES, min_size=2))
def test_shapes_read_back_as_written(shapes):
    read = parse_shapes(format_shapes(shapes))
    assert read == (shapes if len(set(shapes.values())) > 1 else {"": shapes.popitem()[1]})


@given(st.text("0123456789x,:; -a", max_size=12))
def test_any_text_is_a_shape_or_a_clear_error(text):
    try:
        shapes = parse_shapes(text)
    except InputError:
        return
    assert all(size >= -1 for shape in shapes.values() for size in shape)


def test_an_unknown_device_is_refused_even_with_a_named_baseline(manifests, models):
    given = f"model.source={models}/dense.onnx", "input_shape=1x32", "baseline=onnxruntime"
    with pytest.raises(InputError, match="No backend has device=cdua"):
        plan(manifests(*given, "device=cdua"))
