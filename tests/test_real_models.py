"""Published models on public data: the scores that other tools get must come out here too."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from infersweep.machine import this_cpu

pytestmark = pytest.mark.real
BACKENDS = ("pytorch", "onnxruntime", "tvm")


def right(result):
    assert result.status == "ok", result.reason
    return round(result.metrics[result.scoring.metric] * result.scoring.examples)


def test_distilbert_on_sst2(sweep, data):
    results = sweep("experiment=demo", f"dataset.path={data}/sst2/dev.tsv")
    assert [right(results[name]) for name in BACKENDS] == [794] * 3
    assert right(results["onnxruntime-dynamic_int8"]) >= 785


def test_full_range_int8_is_judged_by_what_it_does_on_this_cpu(sweep, data):
    overrides = "model=distilbert_sst2", f"dataset.path={data}/sst2/dev.tsv"
    result = sweep(*overrides, "quantization=avx512_vnni")["onnxruntime-avx512_vnni"]
    if this_cpu().saturates_int8:
        assert not result.meets_goal
        assert "no VNNI" in result.reason
    else:
        assert right(result) >= 785


def test_resnet50_on_imagenet(sweep, data):
    overrides = f"dataset.path={data}/imagenet/val.csv", "dataset.limit=200"
    results = sweep("experiment=resnet50", *overrides)
    assert [right(results[name]) for name in BACKENDS] == [172] * 3


def test_roberta_on_squad2(sweep, data):
    overrides = "baseline=onnxruntime", f"dataset.path={data}/squad/dev_300.json"
    result = sweep("model=roberta_squad2", *overrides)["onnxruntime"]
    assert result.metrics["f1"] == pytest.approx(0.849, abs=0.01)


OPTIMUM = """
import sys
from optimum.onnxruntime import AutoQuantizationConfig, ORTQuantizer

quantizer = ORTQuantizer.from_pretrained(sys.argv[1], file_name="model.onnx")
for name in sys.argv[2:]:
    quantizer.quantize(getattr(AutoQuantizationConfig, name)(is_static=False), save_dir=name)
"""


def test_the_presets_compute_what_optimums_own_do(sweep, models, tmp_path):
    presets = ["arm64", "avx2", "avx512", "avx512_vnni"]
    sweep(f"model.source={models}/classifier", f"quantization=none,{','.join(presets)}")
    export = tmp_path / "out/onnxruntime/convert"
    (export / "config.json").write_bytes((models / "classifier/config.json").read_bytes())
    subprocess.run([sys.executable, "-c", OPTIMUM, export, *presets], cwd=tmp_path, check=True)
    ids = np.arange(5, 20)[None]
    feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    for name in presets:
        ours, theirs = (
            onnxruntime.InferenceSession(tmp_path / path).run(None, feed)
            for path in (
                f"out/onnxruntime-{name}/convert/model.onnx",
                f"{name}/model_quantized.onnx",
            )
        )
        np.testing.assert_array_equal(ours, theirs)
