"""inspect, predict, export and the Python API."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.stats import spearmanr

import infersweep
from infersweep import shipping
from infersweep.cli import main
from infersweep.compose.manifests import compose
from infersweep.errors import InputError
from infersweep.onnx_file import read_onnx
from infersweep.plan.expansion import plan
from infersweep.serving.tensors import RefusedError
from support.tiny_models import graph

WITHOUT_INFERSWEEP = """
import runpy, sys
sys.modules.update(dict.fromkeys(["infersweep", "infersweep_onnx", "infersweep_tvm", "pydantic"]))
sys.path[0] = sys.argv.pop(1)
runpy.run_path(sys.path[0] + "/run.py", run_name="__main__")
"""


def run_export(folder, *words):
    command = [sys.executable, "-c", WITHOUT_INFERSWEEP, folder, *words]
    return subprocess.run(command, capture_output=True, text=True)


def command(*words):
    words = [sys.executable, "-m", "infersweep", *map(str, words)]
    return subprocess.run(words, capture_output=True, text=True)


def test_inspect_reads_no_weights_and_ends_with_a_command_that_works(tmp_path, capsys):
    text = "(float[N, 2048] x, int64[N, L] ids) => (float[N, 8] y) { y = MatMul(x, w) }"
    onnx.save(graph(text, w=(2048, 8)), path := tmp_path / "模型 (v2).onnx")
    assert main(["inspect", str(path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["inputs"]["ids"] == {"dtype": "int64", "dims": ["N", "L"]}
    assert (found["opset"], found["operators"]) == (18, {"MatMul": 1})
    assert found["size_mb"] == path.stat().st_size / 1e6
    assert str(infersweep.inspect(path)).endswith(found["command"])
    jobs = plan(compose(shlex.split(found["command"])[1:], tmp_path))
    assert jobs[0].request.shapes == {"x": (1, 2048), "ids": (1, 128)}


def test_inspect_reads_a_checkpoint(models):
    found = infersweep.inspect(models / "classifier")
    assert (found.task, found.outputs["logits"].dims) == ("text-classification", ("batch", 2))
    assert list(found.inputs) == ["input_ids", "attention_mask", "token_type_ids"]


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    text = "(float[1, 2048] x) => (float[1, 8] y) { y = MatMul(x, w) }"
    content = graph(text, w=(2048, 8)).SerializeToString()
    for size in [0, *np.random.default_rng(0).integers(1, len(content), 20), len(content) - 1]:
        (tmp_path / "m.onnx").write_bytes(content[:size])
        with pytest.raises(InputError, match="cut short"):
            read_onnx(tmp_path / "m.onnx")


def test_weights_outside_the_models_folder_are_refused(tmp_path):
    model = graph("(float[1, 64] x) => (float[1, 8] y) { y = MatMul(x, w) }", w=(64, 8))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    model.graph.initializer[0].external_data[0].value = "../w.bin"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its own folder"):
        infersweep.inspect(tmp_path / "inner/m.onnx")


def test_a_pickle_needs_trust(sweep, models, tmp_path):
    folder = shutil.copytree(models / "classifier", tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"model\.trust=true"):
        sweep(f"model.source={folder}")


def test_a_models_own_code_needs_trust(sweep, models, tmp_path):
    folder = shutil.copytree(models / "classifier", tmp_path / "model")
    (folder / "own.py").write_text(f"open('{tmp_path}/ran', 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    config = json.loads((folder / "config.json").read_bytes()) | own
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"model\.trust=true"):
        sweep(f"model.source={folder}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.real
def test_chinese_names_go_from_sweep_to_export(sweep, models, tmp_path):
    folder = shutil.copytree(models / "classifier", tmp_path / "模型 (v2)")
    config = json.loads((folder / "config.json").read_bytes()) | {"id2label": {0: "差", 1: "好"}}
    (folder / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    (folder / "private.json").write_text("{}")
    (tmp_path / "数据.csv").write_text("text,label\n很好 good,好\n不好,差\n", encoding="utf-8")
    data = f"dataset.path={tmp_path}/数据.csv"
    results = sweep(f"model.source={folder}", data, "backend=tvm", "dynamic_dims=[[1,4],[1,9]]")
    assert results["tvm-1x4"].cohort.model == "模型 (v2)"
    predicted = command("predict", tmp_path / "out/tvm-1x4", "很好 good film")
    assert {entry["label"] for entry in json.loads(predicted.stdout)} == {"差", "好"}
    assert predicted.stderr == ""  # the longer gear took it
    assert main(["export", str(tmp_path / "out/tvm-1x4"), str(tmp_path / "导出")]) == 0
    assert not (tmp_path / "导出/private.json").exists()
    shutil.rmtree(tmp_path / "out")
    assert run_export(tmp_path / "导出", "很好 good film").stdout == predicted.stdout
    assert "cut to fit 9 tokens" in run_export(tmp_path / "导出", "film " * 20).stderr


def test_a_bare_classifier_is_scored_and_ships(sweep, tmp_path, capsys):
    text = """(float[N, H, W, 3] x) => (float[N, 3] y) {
        m = ReduceMean<keepdims=0>(x, axes) \n y = Softmax(m) }"""
    onnx.save(graph(text, axes=[1, 2]), tmp_path / "m.onnx")
    for colour in ("red", "green", "blue"):
        (tmp_path / "images" / colour).mkdir(parents=True)
        Image.new("RGB", (9, 7), colour).save(tmp_path / "images" / colour / "a.png")
    results = sweep(
        *(f"model.source={tmp_path}/m.onnx", "model.task=image-classification"),
        *("model.labels=[red,green,blue]", "model.image={size:8,mean:0,std:1}"),
        f"dataset.path={tmp_path}/images",
    )
    assert results["onnxruntime"].metrics["top1"] == 1
    best, *_ = infersweep.load(tmp_path / "out")(tmp_path / "images/blue/a.png")
    assert best == {"label": "blue", "score": pytest.approx(np.e / (np.e + 2))}

    assert main(["export", str(tmp_path / "out"), str(tmp_path / "shipped")]) == 0
    pinned = (tmp_path / "shipped/requirements.txt").read_text().split()
    assert [pin.partition("==")[0] for pin in pinned] == ["numpy", "onnxruntime", "pillow"]
    np.savez(tmp_path / "in.npz", np.zeros((2, 4, 4, 3)))
    run_export(tmp_path / "shipped", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], np.full((2, 3), 1 / 3))
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "shipped")]) == 2
    assert "is in the way" in capsys.readouterr().err

    for file in ("shipped/pipeline.json", "out/onnxruntime/pipeline/pipeline.json"):
        description = json.loads((tmp_path / file).read_bytes()) | {"cpu_needs": ["avx9000"]}
        (tmp_path / file).write_text(json.dumps(description))
    refused = run_export(tmp_path / "shipped", tmp_path / "in.npz")
    assert (refused.returncode, "needs a CPU with avx9000" in refused.stderr) == (2, True)
    with pytest.raises(RefusedError, match="avx9000"):
        infersweep.load(tmp_path / "out")


def test_full_range_int8_records_that_it_needs_vnni(sweep, models, tmp_path):
    overrides = (
        "input_shape=1x32",
        "quantization=dynamic_int8",
        "quantization.reduce_range=true,false",
    )
    sweep(f"model.source={models}/dense.onnx", *overrides)
    needs = {
        path.parts[-3].rpartition("_")[2]: json.loads(path.read_bytes())["cpu_needs"]
        for path in tmp_path.glob("out/*int8*/pipeline/pipeline.json")
    }
    assert (needs["True"], "avx512_vnni" in needs["False"][0]) == ([], True)


@pytest.mark.real
def test_an_onnx_file_with_a_tokenizer_answers_as_its_checkpoint(sweep, models, tmp_path):
    sweep(f"model.source={models}/answerer", "input_shape=1x24")
    shutil.copy(tmp_path / "out/onnxruntime/convert/model.onnx", tmp_path / "bare.onnx")
    keys = "model.task=question-answering", f"model.tokenizer={models}/answerer"
    sweep(f"model.source={tmp_path}/bare.onnx", *keys, "input_shape=1x24", folder="bare")
    question = "who lives in rome", "--context", "the good film is in paris"
    first, second = (
        json.loads(command("predict", tmp_path / job, *question).stdout)
        for job in ("out/pytorch", "bare/onnxruntime")
    )
    assert first == second | {"score": pytest.approx(second["score"], abs=1e-4)}
    assert question[2][first["start"] : first["end"]] == first["answer"]


@pytest.mark.real
def test_a_script_with_no_main_guard_sweeps_twice(models, cache_dir, tmp_path):
    overrides = [
        f"model.source={models}/dense.onnx",
        f"cache_dir={cache_dir}",
        "measure.seconds=0.02",
    ]
    (tmp_path / "script.py").write_text(
        "import infersweep\n"
        "for shape in ('1x32', '2x32'):\n"
        f"    table = infersweep.sweep({overrides} + ['input_shape=' + shape])\n"
        "    print(table.input_shape[0], table.recommended[0], table.latency_p50_ms.dtype)\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["1x32 True float64", "2x32 True float64"]


def test_one_wrong_gear_spoils_the_artifact_that_serves_it(sweep, models):
    geared = "backend=geared", "backend.fault=wrong_pairs", "dynamic_dims=[1,2]"
    result = sweep(f"model.source={models}/dense.onnx", *geared)["geared-fault_wrong_pairs-1x32"]
    assert (result.status, result.metrics["output_max_abs_diff"]) == ("mismatch", 0)
    assert result.reason.startswith("At its gear 2x32")


def test_loading_a_model_leaves_the_caller_its_cores(sweep, models, tmp_path):
    sweep(
        f"model.source={models}/dense.onnx", "input_shape=1x32", "backend=tvm", "measure.threads=1"
    )
    before = os.sched_getaffinity(0)
    infersweep.load(tmp_path / "out/tvm")({"x": np.ones((1, 32))})
    assert os.sched_getaffinity(0) == before


def test_a_reranker_is_graded_by_rank_and_its_export_gives_raw_scores(sweep, models, tmp_path):
    pairs = [
        ("who lives", "in paris"),
        ("what film", "the plot is dull"),
        ("where", "rome is fine"),
    ]
    rows = "".join(f"{query}\t{text}\t{score}\n" for score, (query, text) in enumerate(pairs))
    (tmp_path / "dev.tsv").write_text(f"query\tpassage\tscore\n{rows}")
    data = f"dataset.path={tmp_path}/dev.tsv", "baseline=onnxruntime"
    result = sweep(f"model.source={models}/ranker", *data)["onnxruntime"]
    shipping.export(tmp_path / "out/onnxruntime", tmp_path / "shipped")
    predict = infersweep.load(tmp_path / "shipped")
    scores = [predict(*pair)[0]["score"] for pair in pairs]
    lines = (tmp_path / "out/onnxruntime/benchmark/predictions.jsonl").read_text().splitlines()
    assert scores == pytest.approx([json.loads(line)["answer"][0] for line in lines])
    assert result.metrics["spearman"] == pytest.approx(spearmanr(scores, range(3)).statistic)


@pytest.mark.real
def test_an_onnx_file_on_the_hub_is_named_and_found():
    with pytest.raises(InputError, match=r"model\.source=(hf://\S+/onnx/model\.onnx)") as refusal:
        infersweep.inspect("Xenova/all-MiniLM-L6-v2")
    found = infersweep.inspect(str(refusal.value).rpartition("=")[2])
    assert (found.task, found.size_mb > 80) == ("feature-extraction", True)
