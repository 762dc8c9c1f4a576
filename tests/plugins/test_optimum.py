"""Our levels, presets and exports beside Optimum's own, in Optimum's environment."""

import json
import shutil
import subprocess
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import infersweep
from infersweep.backend.targets import environment_python
from infersweep.shipping import export

pytestmark = pytest.mark.real
IDS = np.arange(5, 20)[None]
FEED = {"input_ids": IDS, "attention_mask": IDS * 0 + 1, "token_type_ids": IDS * 0}
LEVELS, PRESETS = ["O1", "O2", "O3"], ["arm64", "avx2", "avx512", "avx512_vnni"]
THEIRS = f"""
import sys
from optimum import onnxruntime as o

for name in {PRESETS}:
    settings = getattr(o.AutoQuantizationConfig, name)(is_static=False)
    o.ORTQuantizer.from_pretrained(sys.argv[1], "model.onnx").quantize(settings, name, "")
for name in {LEVELS}:
    settings = getattr(o.AutoOptimizationConfig, name)()
    o.ORTOptimizer.from_pretrained(sys.argv[1], ["model.onnx"]).optimize(settings, name, "")
"""


def in_optimum(script, *arguments, folder):
    command = [environment_python("optimum"), "-c", script, *arguments]
    subprocess.run(command, cwd=folder, check=True)


def operators(file):
    return Counter(node.op_type for node in onnx.load(file).graph.node)


@pytest.mark.parametrize("exporter", ["torch", "optimum"])
def test_the_levels_and_presets_compute_what_optimums_own_do(sweep, models, tmp_path, exporter):
    given = f"model.source={models}/classifier", f"exporter={exporter}"
    sweep(*given, f"quantization=none,{','.join(PRESETS)}")
    sweep(*given, f"optimization={','.join(LEVELS)}", folder="levels")
    job = "onnxruntime-optimum" if exporter == "optimum" else "onnxruntime"
    shutil.copy(models / "classifier/config.json", plain := tmp_path / f"out/{job}/convert")
    in_optimum(THEIRS, plain, folder=tmp_path)
    for name in PRESETS + LEVELS:
        folder = tmp_path / ("levels" if name in LEVELS else "out")
        files = folder / f"{job}-{name}/convert/model.onnx", tmp_path / name / "model.onnx"
        np.testing.assert_array_equal(
            *(onnxruntime.InferenceSession(f).run(None, FEED) for f in files)
        )
        assert operators(files[0]) == operators(files[1]), name


OPENS = """
import json, sys, torch
from optimum import onnxruntime as o

folder, kind, output = sys.argv[1:]
ids = torch.arange(5, 20)[None]
text = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
inputs = {"pixel_values": torch.ones(1, 3, 32, 32)} if "Image" in kind else text
found = getattr(o, f"ORTModelFor{kind}").from_pretrained(folder)(**inputs)[output]
json.dump(found.tolist(), open("found.json", "w"))
"""


@pytest.mark.parametrize(
    ("name", "kind", "output"),
    [
        ("classifier", "SequenceClassification", "logits"),
        ("answerer", "QuestionAnswering", "end_logits"),
        ("tagger", "TokenClassification", "logits"),
        ("embedder", "FeatureExtraction", "last_hidden_state"),
        ("resnet", "ImageClassification", "logits"),
    ],
)
def test_an_export_opens_in_optimum(sweep, models, tmp_path, name, kind, output):
    sweep(f"model.source={models}/{name}")
    export(tmp_path / "out/onnxruntime", tmp_path / "shipped")
    in_optimum(OPENS, tmp_path / "shipped", kind, output, folder=tmp_path)
    ours = infersweep.load(tmp_path / "shipped")(FEED | {"pixel_values": np.ones((1, 3, 32, 32))})
    np.testing.assert_allclose(
        json.loads((tmp_path / "found.json").read_text()), ours[output], atol=1e-5
    )


def test_the_experiment_sets_optimum_beside_ours(sweep, models):
    results = sweep("experiment=optimum", f"model.source={models}/classifier")
    assert {result.status for result in results.values()} == {"ok"}
    assert {
        "onnxruntime-optimum-all",
        "onnxruntime-optimum-all-avx2",
        "onnxruntime-dynamic_int8",
    } < {*results}
