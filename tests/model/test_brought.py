"""Each kind of source gives the answers of its own library, or is refused with the reason."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from zipfile import ZipFile

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import infersweep
from infersweep.errors import InputError
from infersweep.shipping import export
from support.brought import TEXTS, photo


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def predictors(results, folder):
    assert {job: r.reason for job, r in results.items() if r.status != "ok"} == {}
    return [infersweep.load(folder / job) for job in results if not job.startswith("pytorch")]


def scores(predict, text):
    return [one["score"] for one in sorted(predict(text), key=lambda one: one["label"])]


def test_a_rope_encoder_from_transformers_5_keeps_its_answer(sweep, brought, tmp_path):
    (predict,) = predictors(sweep(f"model.source={brought}/rope"), tmp_path / "out")
    wanted = expected(brought / "rope")
    np.testing.assert_allclose([scores(predict, text) for text in TEXTS], wanted, atol=1e-4)
    export(tmp_path / "out/onnxruntime", tmp_path / "shipped")
    printed = subprocess.check_output([sys.executable, tmp_path / "shipped/run.py", TEXTS[2]])
    np.testing.assert_allclose(scores(json.loads, printed), wanted[2], atol=1e-4)


def test_optimum_refuses_what_its_transformers_would_misread(sweep, brought):
    result = sweep(f"model.source={brought}/rope", "exporter=optimum")["onnxruntime-optimum"]
    assert (result.status, result.variant.exporter) == ("unsupported", "optimum")
    assert "rope_parameters" in result.reason


def test_the_exporter_makes_no_second_job_where_nothing_is_exported(
    sweep, models, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    both = "exporter=torch,optimum", "backend=pytorch,onnxruntime"
    results = sweep(f"model.source={models}/classifier", *both)
    exporters = {job: result.variant.exporter for job, result in results.items()}
    assert exporters == {"pytorch": "", "onnxruntime": "torch", "onnxruntime-optimum": "optimum"}
    assert "make optimum-env" in results["onnxruntime-optimum"].reason


def test_an_adapter_is_merged_with_its_own_head(sweep, brought, tmp_path):
    assert infersweep.inspect(brought / "adapter").outputs["logits"].dims == ("batch", 3)
    (predict,) = predictors(sweep(f"model.source={brought}/adapter"), tmp_path / "out")
    ours = [scores(predict, text) for text in TEXTS]
    np.testing.assert_allclose(ours, expected(brought / "adapter"), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name: "classifier" not in name and name, "no weights for classifier"),
        (lambda name: name.replace("layer.1.", "layer.7."), "does not fit its base"),
    ],
)
def test_an_adapter_that_would_load_in_part_is_refused(sweep, brought, tmp_path, change, message):
    file = shutil.copytree(brought / "adapter", tmp_path / "a") / "adapter_model.safetensors"
    save_file({change(n): array for n, array in load_file(file).items() if change(n)}, file)
    with pytest.raises(InputError, match=message):
        sweep(f"model.source={file.parent}", "backend=pytorch")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_virtual_tokens": 8}, "cannot be merged"),
        ({"task_type": "CAUSAL_LM"}, "text generation"),
        ({"base_model_name_or_path": "/gone/base"}, "base_model_name_or_path in .* no file"),
    ],
)
def test_an_adapter_says_why_it_cannot_be_used(brought, tmp_path, settings, message):
    file = shutil.copytree(brought / "adapter", tmp_path / "a") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(InputError, match=message):
        infersweep.inspect(file.parent)


def test_dense_layers_and_prompts_are_sentence_transformers(sweep, brought, tmp_path):
    sweep(f"model.source={brought}/searcher")
    export(tmp_path / "out/onnxruntime", tmp_path / "shipped")
    embed = infersweep.load(tmp_path / "shipped")
    ours = [[embed(t, role=role)["embedding"] for t in TEXTS] for role in ("", "query", "document")]
    np.testing.assert_allclose(ours, expected(brought / "searcher"), atol=1e-5)


@pytest.mark.parametrize("name", ["dino", "vit", "clip"])
@pytest.mark.real
def test_image_embeddings(sweep, brought, tmp_path, name):
    (tmp_path / "photos").mkdir()
    for seed in range(9):
        photo(seed=seed).save(tmp_path / f"photos/{seed}.png")
    given = f"model.source={brought}/{name}", f"dataset.path={tmp_path}/photos"
    results = sweep(*given, "quantization=none,dynamic_int8", "backend=pytorch,onnxruntime")
    embed, _ = predictors(results, tmp_path / "out")
    np.testing.assert_allclose(embed(photo())["embedding"], expected(brought / name), atol=1e-3)
    for backend in "pytorch", "onnxruntime":
        assert 0.5 < results[f"{backend}-dynamic_int8"].metrics["agreement"] < 1


def test_detr_finds_the_boxes_that_transformers_finds(sweep, brought, tmp_path):
    results = sweep(f"model.source={brought}/detr", "input_shape=1x3x48x64")
    (detect,) = predictors(results, tmp_path / "out")
    for width, theirs in zip((128, 96), expected(brought / "detr"), strict=True):
        ours, order = detect(photo(width, 96)), np.argsort(theirs["scores"])[::-1]
        assert [one["label"] for one in ours] == [
            ["cat", "dog"][theirs["labels"][n]] for n in order
        ]
        boxes = np.clip(theirs["boxes"], 0, [width, 96] * 2)[order]
        assert len(boxes)
        np.testing.assert_allclose([[*one["box"].values()] for one in ours], boxes, atol=0.05)


def test_a_program_keeps_its_names_and_dynamic_axes(sweep, brought, tmp_path):
    found = infersweep.inspect(brought / "program/model.pt2")
    assert (list(found.inputs), list(found.outputs)) == (["ids", "extra_bias"], ["scores", "best"])
    (predict,) = predictors(sweep(f"model.source={found.source}"), tmp_path / "out")
    ours = predict({"ids": [[0, 1, 2]], "extra_bias": np.ones((1, 3))})
    for name, theirs in expected(brought / "program").items():
        np.testing.assert_allclose(ours[name], theirs, atol=1e-5)


def test_a_program_is_refused_at_a_size_where_the_model_takes_another_path(sweep, brought):
    with pytest.raises(InputError, match="another path"):
        sweep(f"model.source={brought}/program/model.pt2", "input_shape=ids:2x4", "backend=pytorch")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def edited(brought, tmp_path, member, change):
    with ZipFile(brought / "program/model.pt2") as old, ZipFile(tmp_path / "m.pt2", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, change(content) if name.endswith(member) else content)
    return tmp_path / "m.pt2"


def test_a_programs_examples_and_guards_are_never_run(sweep, brought, tmp_path):
    mark = tmp_path / "ran"
    file = edited(brought, tmp_path, "sample_inputs/model.pt", lambda _: pickle.dumps(Trap(mark)))
    assert sweep(f"model.source={file}", "backend=pytorch")["pytorch"].status == "ok"
    guard = f"\"guards_code\": [\"__import__('os').mkdir('{mark}')\", ".encode()
    edited(brought, tmp_path, "model.json", lambda old: old.replace(b'"guards_code": [', guard))
    assert sweep(f"model.source={file}", "backend=pytorch", folder="2")["pytorch"].status == "ok"
    assert not mark.exists()


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true'),
        ("weights_config.json", b'"weight_0"', b'"model.pt"'),
        ("model.json", b"Symbol('", b"print('ran') or Symbol('"),
        ("model.json", b"torch.ops.aten.mean.dim", b"torch.serialization.os.getcwd"),
        ("model.json", b'"head.bias"', b'"head.bias; print(1)"'),
    ],
)
def test_a_program_that_could_run_code_needs_trust(brought, tmp_path, member, old, new):
    with pytest.raises(InputError, match=r"could run code.*model\.trust=true"):
        infersweep.inspect(edited(brought, tmp_path, member, lambda text: text.replace(old, new)))


def test_a_program_in_training_mode_or_cut_short_is_refused(brought, tmp_path):
    with pytest.raises(InputError, match=r"training mode.*model\.eval"):
        infersweep.inspect(brought / "training/model.pt2")
    (tmp_path / "cut.pt2").write_bytes((brought / "program/model.pt2").read_bytes()[:900])
    with pytest.raises(InputError, match="cut short"):
        infersweep.inspect(tmp_path / "cut.pt2")


@pytest.mark.real
@pytest.mark.parametrize("name", ["script.pt", "weights.pth"])
def test_the_two_lines_of_advice_make_a_program(brought, tmp_path, name):
    with pytest.raises(InputError) as refusal:
        infersweep.inspect(brought / name)
    _, *lines = map(str.strip, str(refusal.value).splitlines())
    before = """import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(10, 16), torch.nn.Linear(16, 3)
    def forward(self, x):
        return self.head(x)
model, example = Net(), torch.ones(2, 16)"""
    subprocess.run([sys.executable, "-c", "\n".join([before, *lines])], cwd=tmp_path, check=True)
    (output,) = infersweep.inspect(tmp_path / "model.pt2").outputs.values()
    assert (len(lines), output.dims[1]) == (2, 3)


MODULE = """
import sys, numpy, torch, infersweep

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Dropout()
        )

    def forward(self, image):
        return self.layers(image)

torch.manual_seed(0)
net, example = Net(), torch.randn(1, 3, 8, 8)
words = [*sys.argv[1:], "backend=onnxruntime,tvm", "dynamic_dims=[1,3]", "output_dir=out"]
rows = infersweep.sweep(words, model=net, inputs=example)
assert {*rows.status} == {"ok"} and {*rows.model} == {"Net"} and len(rows) == 6, rows.reason
assert net.training
ours = infersweep.load("out/onnxruntime-1x3x8x8")({"image": example.numpy()})["output"]
numpy.testing.assert_allclose(ours, net.eval()(example).detach(), atol=1e-5)
assert infersweep.sweep(words, model=net, inputs=example).equals(rows)  # the same sweep, resumed
"""


@pytest.mark.real
def test_a_module_is_swept_from_python(tmp_path, cache_dir):
    briefly = "measure.iterations=4", "measure.rounds=2", f"cache_dir={cache_dir}"
    subprocess.run([sys.executable, "-c", MODULE, *briefly], cwd=tmp_path, check=True)
