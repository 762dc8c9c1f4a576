"""Published models on public data: the scores that other tools get must come out here too."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import infersweep
from infersweep.base.hardware import this_cpu

pytestmark = pytest.mark.real
BACKENDS = ("pytorch", "onnxruntime", "tvm")


def right(result):
    assert result.status == "ok", result.reason
    return round(result.metrics[result.scoring.metric] * result.scoring.examples)


def test_distilbert_on_sst2(sweep, data):
    results = sweep("experiment=demo", f"dataset.path={data}/sst2/dev.tsv")
    assert [right(results[name]) for name in BACKENDS] == [794] * 3
    assert min(right(results[f"{name}-dynamic_int8"]) for name in ("onnxruntime", "tvm")) >= 785


def test_full_range_int8_is_judged_by_what_it_does_on_this_cpu(sweep, data):
    overrides = "model=distilbert_sst2", f"dataset.path={data}/sst2/dev.tsv"
    result = sweep(*overrides, "quantization=avx512_vnni")["onnxruntime-avx512_vnni"]
    if this_cpu().saturates_int8:
        assert not result.meets_goal
        assert "no VNNI" in result.reason
    else:
        assert right(result) >= 785


def test_resnet50_on_imagenet(sweep, data, tmp_path):
    overrides = f"dataset.path={data}/imagenet/val.csv", "dataset.limit=200"
    results = sweep("experiment=resnet50", *overrides)
    assert [right(results[name]) for name in BACKENDS] == [172] * 3
    for name in BACKENDS:
        words = "predict", tmp_path / "out" / name, data / "imagenet/kitten.jpg"
        answer = subprocess.check_output([sys.executable, "-m", "infersweep", *words])
        assert "cat" in json.loads(answer)[0]["label"]


@pytest.mark.slow
def test_roberta_on_squad2(sweep, data):
    overrides = "baseline=onnxruntime", f"dataset.path={data}/squad/dev_300.json"
    result = sweep("model=roberta_squad2", *overrides)["onnxruntime"]
    assert result.metrics["f1"] == pytest.approx(0.849, abs=0.01)


@pytest.mark.slow
def test_static_int8_keeps_resnet50_and_distilbert(sweep, data):
    common = "quantization=static_int8", "baseline=onnxruntime"
    images = (
        f"dataset.path={data}/imagenet/val.csv",
        f"calibration.path={data}/imagenet/calibration",
    )
    results = sweep(
        "model=resnet50", *common, *images, "dataset.limit=200", "backend=onnxruntime,openvino"
    )
    assert min(map(right, results.values())) >= 165  # near-equal recipes differ by a few rows
    texts = f"dataset.path={data}/sst2/dev.tsv", f"calibration.path={data}/sst2/train_500.tsv"
    results = sweep("model=distilbert_sst2", *common, *texts, folder="texts")
    assert right(results["onnxruntime-static_int8"]) >= 783


def test_minilm_on_sts(sweep, data):
    overrides = "baseline=onnxruntime", f"dataset.path={data}/stsb/stsb-en-dev.csv"
    result = sweep("model=minilm", *overrides)["onnxruntime"]
    assert result.metrics["spearman"] == pytest.approx(0.8672, abs=0.002)


@pytest.mark.parametrize("name", ["mnist-8", "shufflenet-v2-12-int8"])
def test_the_model_zoos_reference_outputs(sweep, data, tmp_path, name):
    (model,) = (data / "onnx" / name).glob("*.onnx")
    results = sweep(f"model.source={model}", "backend=onnxruntime,tvm")
    assert results["tvm"].status == "ok"
    for job in (job for job, result in results.items() if result.status == "ok"):
        predict = infersweep.load(tmp_path / "out" / job)
        for case in model.parent.glob("test_data_set_*"):
            given, expected = (
                onnx.numpy_helper.to_array(onnx.load_tensor(case / f"{end}_0.pb"))
                for end in ("input", "output")
            )
            (actual,) = predict({"arr_0": given}).values()
            assert actual.argmax() == expected.argmax()
            if name == "mnist-8":  # int8 arithmetic differs between CPUs
                np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_minilm_on_scifact(sweep, data):
    given = f"dataset.path={data}/scifact-small", "baseline=onnxruntime"
    results = sweep("experiment=retrieval", *given)
    assert results["onnxruntime"].metrics["ndcg10"] == pytest.approx(0.8737, abs=0.003)
    assert results["onnxruntime-dynamic_int8"].metrics.retention > 0.98


def test_yolox_on_coco(sweep, data):
    given = f"model.source={data}/onnx/yolox-nano/model.onnx", "backend=onnxruntime,openvino,tvm"
    results = sweep("experiment=yolox", *given, f"dataset.path={data}/coco/instances_val2017.json")
    assert [r.metrics["map"] for r in results.values()] == pytest.approx([0.294] * 3, abs=0.01)


OWNERS = """
import json, sys
from infersweep.serving.host import import_torchvision

import_torchvision()
import timm, torch, transformers
from PIL import Image

image = Image.open(sys.argv[1])
model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(image)
embed = transformers.pipeline("image-feature-extraction", "facebook/dinov2-small", pool=True)
detect = transformers.pipeline("object-detection", "facebook/detr-resnet-50")
best = model(pixels[None]).softmax(1).max().item()
print(json.dumps([best, embed(image)[0], detect(image, threshold=0.9)]))
"""


def test_timm_dinov2_and_detr_answer_as_in_their_own_libraries(sweep, data, tmp_path):
    photo = data / "coco/val2017/000000532481.jpg"
    best, embedding, boxes = json.loads(
        subprocess.check_output([sys.executable, "-c", OWNERS, photo])
    )
    (tmp_path / "photos").mkdir()
    shutil.copy(photo, tmp_path / "photos")

    def answers(name, *given):
        where = f"dataset.path={tmp_path}/photos", "backend=onnxruntime,openvino,tvm"
        results = sweep(*given, *where, "baseline=onnxruntime", folder=name)
        assert [result.status for result in results.values()] == ["ok"] * 3
        return [infersweep.load(tmp_path / name / job)(photo) for job in results]

    for ours in answers("timm", "model.source=timm/resnet18.a1_in1k"):
        assert ours[0]["score"] == pytest.approx(best, abs=1e-4)
    for ours in answers("dino", "experiment=image_embeddings", "quantization=none"):
        np.testing.assert_allclose(ours["embedding"], embedding, atol=0.05)
    for ours in answers("detr", "experiment=detection", "quantization=none"):
        for theirs in boxes:
            same = ([*one["box"].values()] for one in ours if one["label"] == theirs["label"])
            assert any(np.allclose(box, [*theirs["box"].values()], atol=2) for box in same)
