"""The converter's config.ini. None of this needs MindSpore Lite."""

import random

import onnx
import pytest

from infersweep import InputError
from infersweep.compose.manifests import compose
from infersweep.errors import UnsupportedError
from infersweep.manifest import PLACES
from infersweep.plan.expansion import plan
from support.tiny_models import graph

BATCHES = "[ascend_context]\ninput_shape=data:[-1,3,8,8]\ndynamic_dims=[1],[2],[3]\n"


@pytest.fixture
def jobs(tmp_path):
    """Those of a sweep on mindspore_lite, over a model of `inputs`."""

    def planned(*overrides, inputs="float[N,3,H,W] data", config=None):
        text = f"({inputs}) => (float[N,3,H,W] y) {{ y = Relu(data) }}"
        onnx.save(graph(text), tmp_path / "net.onnx")
        if config is not None:
            file = tmp_path / "config.ini"
            file.write_bytes(config if isinstance(config, bytes) else config.encode())
            overrides += (f"backend.config_path={file}",)
        given = [f"model.source={tmp_path}/net.onnx", "backend=mindspore_lite", *overrides]
        return [job for job in plan(compose(given, tmp_path / "out")) if job.requested_by]

    return planned


def written(job):
    return job.backend.settings_files(job.request)["config.ini"]


def manifests(jobs):
    return [job.manifest.model_dump(exclude=PLACES) for job in jobs]


@pytest.mark.parametrize(
    ("inputs", "overrides", "lines"),
    [
        (
            "float[N,3,H,W] data",
            ["input_shape=1x3x8x8"],
            "input_shape=data:[1,3,8,8]\nprecision_mode=enforce_fp32",
        ),
        (
            "float[N,3,H,W] data",
            ["input_shape=1x3x8x8", "dynamic_dims=[1,2,3]", "precision=fp16", "backend.aoe=true"],
            "input_shape=data:[-1,3,8,8]\ndynamic_dims=[1],[2],[3]\nprecision_mode=enforce_fp16\n"
            'aoe_mode="subgraph tuning, operator tuning"',
        ),
        (
            "float[N,3,H,W] data",
            ["input_shape=1x3x8x8", "dynamic_dims=[[8,8],[16,32]]"],
            "input_format=NCHW\ninput_shape=data:[1,3,-1,-1]\ndynamic_dims=[8,8],[16,32]\n"
            "precision_mode=enforce_fp32",
        ),
        (
            "float[N,3,8,8] data, float[N,1,8,8] b",
            ["dynamic_dims=[1,2]"],
            "input_shape=data:[-1,3,8,8];b:[-1,1,8,8]\ndynamic_dims=[1],[2];[1],[2]\n"
            "precision_mode=enforce_fp32",
        ),
    ],
)
def test_the_file_has_the_documented_syntax_and_reads_back(jobs, inputs, overrides, lines):
    own = jobs("device=ascend", *overrides, inputs=inputs)
    assert {written(job) for job in own} == {f"[ascend_context]\n{lines}\n"}
    assert manifests(jobs("device=ascend", inputs=inputs, config=written(own[0]))) == manifests(own)
    both = jobs("device=ascend", *overrides, inputs=inputs, config=written(own[0]))
    assert manifests(both) == manifests(own)


@pytest.mark.parametrize(
    ("inputs", "shape", "gears", "reason"),
    [
        ("int64[N,L] data", "1x-1", "[64,128]", "every input has 4 axes, and data is 1x-1"),
        ("float[N,3,8,8] data, float[N,8] b", "data:1x3x8x8", "[1,2]", "4 axes, and b is -1x8"),
        ("float[N,3,8,8] data, float[1,1,8,8] b", "data:1x3x8x8", "[1,2]", "every input varies"),
        ("float[N,3,H,W] data", "-1x3x-1x-1", "[[1,8,8],[2,9,9]]", "either the batch"),
        ("float[N,3,H,W] data", "1x3x-1x8", "[8,9]", "height and width"),
        ("float[N,3,8,8] data, float[M,3,8,8] b", "-1x3x8x8", "[[1,2],[2,4]]", "the same sizes"),
    ],
)
def test_gears_that_the_converter_rejects_are_unsupported(jobs, inputs, shape, gears, reason):
    given = "device=ascend", f"input_shape='{shape}'", f"dynamic_dims={gears}"
    (job, *_) = jobs(*given, inputs=inputs)
    assert not job.backend.settings_files(job.request)
    with pytest.raises(UnsupportedError, match=reason):
        job.backend.plan(job.request)


@pytest.mark.parametrize("seed", range(8))
def test_any_gears_read_back_and_a_jobs_manifest_gives_them_again(jobs, seed):
    chance, inputs = random.Random(seed), "float[N,C,H,W] data, float[N,C,H,W] b"
    shape = chance.choice(["-1x3x5x5", "2x3x-1x-1", "2x-1x-1x3"])
    gears = [*zip(*(chance.sample(range(1, 10), 3) for _ in range(shape.count("-1"))), strict=True)]
    given = f"input_shape={shape}", f"dynamic_dims={list(map(list, gears))}"
    first = jobs("device=ascend", *given, inputs=inputs)[0]
    (again, *_) = jobs("device=ascend", inputs=inputs, config=written(first))
    assert again.request.gears == first.request.gears
    (again, *_) = plan([first.manifest])
    assert again.request.gears == first.request.gears


@pytest.mark.parametrize(
    "config",
    [
        BATCHES.replace("\n", "\r\n").encode("utf-8-sig"),
        BATCHES.partition("\n")[2].replace("input_shape", "Input_Shape"),
        '# ours\n[ascend_context]\n  input_shape = "data:[-1, 3, 8, 8]"\n   dynamic_dims=[1~3] #',
        BATCHES + "input_format=NCHW\nprecision_mode=enforce_origin\naoe_mode=\n",
    ],
)
def test_a_file_as_people_save_it_supplies_the_gears(jobs, config):
    assert manifests(jobs(config=config)) == manifests(
        jobs("input_shape=1x3x8x8", "dynamic_dims=[1,2,3]")
    )


def test_its_gears_serve_every_backend_of_the_sweep(jobs):
    found = jobs("backend=onnxruntime,mindspore_lite", config=BATCHES)
    assert [job.manifest.backend.options for job in found] == [{}] * 6


def test_other_lines_reach_the_converter(jobs):
    more = "op_select_impl_mode=high_precision\n\n[acl_init_options]\nge.bufferOptimize=off\n"
    text = written(jobs("device=ascend", config=BATCHES + more)[0])
    assert text == BATCHES + "precision_mode=enforce_fp32\n" + more


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (BATCHES, "dynamic_dims=[1,2]", r"conflicts with the manifest's dynamic_dims"),
        (BATCHES, "input_shape=1x3x9x9", "conflicts with the manifest's input_shape"),
        (BATCHES, "input_shape=4x3x8x8", "conflicts with the manifest's input_shape"),
        (BATCHES + "precision_mode=enforce_fp16", "precision=fp32", "manifest's precision=fp32"),
        (BATCHES + 'aoe_mode="operator tuning"', "backend.aoe=false", "manifest's backend.aoe"),
        (BATCHES + "precision_mode=fast", "", "Use one of enforce_fp32"),
        (BATCHES + "dynamic_dims=[4]", "", "line 4.*already exists"),
        (BATCHES.replace("[3]", "[3,4]"), "", "a size for each -1"),
        (BATCHES.replace("[3]", "3"), "", r"must be like \[1\],\[2\]"),
        (BATCHES.replace("[3]", "[1~999999999]"), "", "over 100 gears"),
        (BATCHES.replace("data", "image"), "", "no input image"),
        (BATCHES.encode("utf-16"), "", "not UTF-8"),
        ("", "", "no settings under"),
    ],
)
def test_a_conflict_or_a_bad_file_is_refused(jobs, config, override, message):
    with pytest.raises(InputError, match=message):
        jobs(*filter(None, [override]), config=config)


def test_without_ascend_each_gear_keeps_the_file_and_has_no_latency(sweep, tmp_path):
    onnx.save(
        graph("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }"), tmp_path / "n.onnx"
    )
    model = f"model.source={tmp_path}/n.onnx", "backend=mindspore_lite"
    results = sweep(*model, "device=ascend", "dynamic_dims=[1,2]")
    assert [result.status for result in results.values()] == ["unsupported"] * 2
    for result in results.values():
        assert "latency_p50_ms" not in result.metrics
        assert "[1],[2]" in (tmp_path / "out" / result.job / "convert/config.ini").read_text()


@pytest.mark.parametrize("setting", ["precision=fp16", "backend.aoe=true"])
def test_what_would_change_nothing_on_the_cpu_is_unsupported(sweep, models, setting):
    dense = f"model.source={models}/dense.onnx", "input_shape=1x32", "backend=mindspore_lite"
    _, result = sweep(*dense, setting).values()
    assert (result.status, "would change nothing" in result.reason) == ("unsupported", True)
