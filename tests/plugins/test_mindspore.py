"""MindSpore Lite, in the environment that `make mindspore-env` builds."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import infersweep
from infersweep import shipping
from support.tiny_models import graph

pytestmark = pytest.mark.real
ON_IT = "backend=mindspore_lite"


def sweep_graph(sweep, tmp_path, text, *overrides):
    onnx.save(graph(text), tmp_path / "net.onnx")
    return [*sweep(f"model.source={tmp_path}/net.onnx", ON_IT, *overrides).values()][-1]


def test_a_text_model_is_scored_on_its_gears_and_exported(sweep, models, tmp_path):
    (tmp_path / "dev.tsv").write_text("text\ngood film\nthe plot was very dull not good\n")
    data = f"dataset.path={tmp_path}/dev.tsv", "dynamic_dims=[[1,16],[1,32]]"
    results = sweep(f"model.source={models}/classifier", ON_IT, *data)
    assert [result.metrics["agreement"] for result in results.values()] == [1] * 4
    files = tmp_path.glob("out/*/convert/*.mindir")
    assert len({file.stat().st_ino for file in files}) == 1
    shipping.export(tmp_path / "out/mindspore_lite-1x16", tmp_path / "shipped")
    answer = subprocess.check_output([sys.executable, tmp_path / "shipped/run.py", "good film"])
    expected = subprocess.check_output(
        [sys.executable, "-m", "infersweep", "predict", tmp_path / "out/pytorch-1x16", "good film"]
    )
    assert json.loads(answer)[0] == pytest.approx(json.loads(expected)[0], abs=1e-4)
    too_large = dict.fromkeys(
        ["input_ids", "attention_mask", "token_type_ids"], np.full((1, 16), 2**32)
    )
    with pytest.raises(ValueError, match="does not fit 32 bits"):
        infersweep.load(tmp_path / "out/mindspore_lite-1x16")(too_large)


def test_operators_that_it_misreads_are_restated(sweep, tmp_path):
    result = sweep_graph(
        sweep,
        tmp_path,
        """(float[1,2,8,8] x) => (float[1,2,7,7] y) {
            a = HardSwish(x)
            b = HardSigmoid<alpha=0.3, beta=0.4>(a)
            y = MaxPool<kernel_shape=[2,2], dilations=[1,1]>(b) }""",
    )
    assert result.status == "ok", result.reason
    assert result.metrics["output_max_abs_diff"] < 1e-6


def test_the_converters_own_error_is_the_reason(sweep, tmp_path):
    result = sweep_graph(sweep, tmp_path, "(float[3,3] x) => (float y) { y = Det(x) }")
    assert result.status == "unsupported"
    assert "not support onnx data type Det" in result.reason


def test_float64_is_unsupported(sweep, tmp_path):
    result = sweep_graph(sweep, tmp_path, "(double[3] x) => (double[3] y) { y = Add(x, x) }")
    assert (result.status, "float64 as float32" in result.reason) == ("unsupported", True)


@pytest.mark.parametrize("gears", ["null", "[1,2]", "[[8,8],[9,9]]"])
def test_the_real_conversion_for_ascend_says_what_is_missing(sweep, tmp_path, gears):
    """The reason is the converter's first error, so it had none about the gears."""
    text = "(float[N,3,H,W] x) => (float[N,3,H,W] y) { y = Relu(x) }"
    given = "device=ascend", "backend.aoe=true", "input_shape=1x3x8x8", f"dynamic_dims={gears}"
    result = sweep_graph(sweep, tmp_path, text, *given)
    assert (result.status, "CANN" in result.reason) == ("unsupported", True)


@pytest.mark.slow
def test_resnet50_on_imagenet(sweep, data):
    images = f"dataset.path={data}/imagenet/val.csv", "dataset.limit=200"
    result = sweep("model=resnet50", ON_IT, *images)["mindspore_lite"]
    assert result.metrics["top1"] == 172 / 200
    assert result.metrics["output_max_abs_diff"] < 1e-4
