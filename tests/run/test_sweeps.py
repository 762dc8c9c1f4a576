"""Whole sweeps on tiny models, with real runtimes in real workers."""

import json
import random
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from infersweep.errors import InputError
from support.tasks import sentences
from support.tiny_models import graph

BACKENDS = ("pytorch", "onnxruntime", "tvm", "openvino")


def assert_all_backends_agree(results, metrics):
    baseline = results["pytorch"].metrics
    for name in BACKENDS:
        assert results[name].status == "ok", results[name].reason
        assert results[name].metrics["agreement"] == pytest.approx(1, abs=1e-5)
        assert results[name].metrics["output_max_abs_diff"] < 1e-4
        for metric in metrics:
            assert results[name].metrics[metric] == baseline[metric]
            assert results[name].metrics[f"{metric}_delta"] == 0


@pytest.mark.real
def test_text_pairs_score_alike_on_every_backend(sweep, models, tmp_path):
    rows = [f"{text},{text[:9]},{n % 2}" for n, text in enumerate(sentences(25))]
    (tmp_path / "a.csv").write_text("\n".join(["premise,hypothesis,label", *rows]))
    results = sweep(
        f"model.source={models}/classifier",
        f"backend={','.join(BACKENDS)}",
        "input_shape=2x19",
        f"dataset.path={tmp_path}/a.csv",
    )
    assert_all_backends_agree(results, ["accuracy", "f1"])
    assert 0 < results["tvm"].metrics["truncated"] == results["pytorch"].metrics["truncated"] < 1
    assert [results[name].scoring.padded for name in BACKENDS] == [False, False, True, True]
    job = tmp_path / "out" / "tvm"
    assert {"manifest.yaml", "result.json", "job.log", "convert"} < {p.name for p in job.iterdir()}
    samples = json.loads((job / "benchmark" / "samples.json").read_text())["rounds_s"]
    assert np.shape(samples) == (2, 2)
    assert results["tvm"].metrics["latency_p50_ms"] == pytest.approx(np.median(samples) * 1e3)


@pytest.mark.real
def test_questions_score_alike_on_every_backend(sweep, models, tmp_path):
    qas = [{"question": "who lives in rome", "answers": [{"text": "the good film"}]}]
    paragraphs = [{"context": text, "qas": qas} for text in sentences(8, longest=60)]
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    results = sweep(
        f"model.source={models}/answerer",
        f"backend={','.join(BACKENDS)}",
        "input_shape=1x24",
        f"dataset.path={tmp_path}/a.json",
    )
    assert_all_backends_agree(results, ["f1", "exact_match"])


@pytest.mark.real
def test_entities_score_alike_on_every_backend(sweep, models, tmp_path):
    chance, tags = random.Random(0), ["O", "B-PER", "I-PER", "B-LOC"]
    rows = ("".join(f"{w} {chance.choice(tags)}\n" for w in s.split()) for s in sentences(20))
    (tmp_path / "a.conll").write_text("\n".join(rows))
    overrides = f"model.source={models}/tagger", f"dataset.path={tmp_path}/a.conll"
    results = sweep(*overrides, f"backend={','.join(BACKENDS)}", "input_shape=1x16")
    assert_all_backends_agree(results, ["f1"])
    assert 0 < results["tvm"].metrics["f1"] < 1


@pytest.mark.real
def test_embeddings_score_alike_on_every_backend(sweep, models, tmp_path):
    texts = sentences(24)
    (tmp_path / "a.csv").write_text("\n".join(f"{texts[n]},{texts[n + 12]},{n}" for n in range(12)))
    overrides = f"model.source={models}/embedder", f"dataset.path={tmp_path}/a.csv"
    results = sweep(*overrides, f"backend={','.join(BACKENDS)}", "input_shape=3x16")
    assert_all_backends_agree(results, ["spearman"])


def test_images_score_alike_on_every_backend(sweep, models, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 40, 50, 3), np.uint8)
    for number, mode in enumerate(["RGB", "L", "CMYK", "RGB"]):
        (folder := tmp_path / "images" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[number]).convert(mode).save(folder / f"{number}.jpg")
    overrides = f"model.source={models}/resnet", f"dataset.path={tmp_path}/images"
    assert_all_backends_agree(sweep(*overrides, f"backend={','.join(BACKENDS)}"), ["top1", "top5"])
    assert sweep(*overrides, "input_shape=1x3x21x35", folder="odd")["onnxruntime"].status == "ok"


@pytest.mark.real
def test_every_level_and_recipe_builds_and_is_scored_by_agreement(sweep, models, tmp_path):
    (tmp_path / "a.tsv").write_text("\n".join(["text", *sentences(20)]))
    common = (
        f"model.source={models}/classifier",
        "input_shape=1x24",
        f"dataset.path={tmp_path}/a.tsv",
    )
    levels = sweep(*common, "optimization=O1,O2,O3,all", "quantization=none,dynamic_int8")
    presets = sweep(*common, "quantization=none,arm64,avx2,avx512,avx512_vnni", folder="presets")
    size = presets["onnxruntime"].metrics["model_size_mb"]
    for result in (*levels.values(), *presets.values()):
        assert (result.status, result.scoring.metric) == ("ok", "agreement"), result.reason
        if result.variant.quantization != "none":
            assert result.metrics["model_size_mb"] < size
    assert [levels[f"onnxruntime-{level}"].lossy for level in ("O2", "O3")] == [False, True]

    def operators(job):
        return {n.op_type for n in onnx.load(tmp_path / f"out/{job}/convert/model.onnx").graph.node}

    assert "Erf" in operators("onnxruntime-O1")
    assert "BiasGelu" in operators("onnxruntime-O2")
    assert "FastGelu" in operators("onnxruntime-O3")


def test_what_a_backend_cannot_honour_is_unsupported(sweep, models):
    results = sweep(
        f"model.source={models}/dense.onnx",
        "input_shape=1x32",
        "backend=pytorch,openvino,broken",
        "quantization=none,dynamic_int8",
    )
    assert {job for job, result in results.items() if result.status == "ok"} == {
        "onnxruntime",
        "openvino",
    }
    assert "no source=onnx" in results["pytorch"].reason
    assert "no quantization=dynamic_int8" in results["openvino-dynamic_int8"].reason
    assert "pip install --force-reinstall faulty" in results["broken"].reason
    assert results["broken"].status == "unsupported"


def test_without_a_compiler_tvm_says_how_to_get_one(sweep, models, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    results = sweep(f"model.source={models}/dense.onnx", "input_shape=1x32", "backend=tvm")
    assert (results["tvm"].status, results["onnxruntime"].status) == ("unsupported", "ok")
    assert "apt install build-essential" in results["tvm"].reason


def test_a_graph_with_nothing_to_quantize_is_not_called_int8(sweep, tmp_path):
    text = "(float[1, 3, 8, 8] x) => (float[1, 4, 6, 6] y) { y = Conv(x, w) }"
    onnx.save(graph(text, w=(4, 3, 3, 3)), tmp_path / "conv.onnx")
    results = sweep(f"model.source={tmp_path}/conv.onnx", "quantization=dynamic_int8")
    assert results["onnxruntime-dynamic_int8"].status == "unsupported"


def test_each_fault_costs_one_row(is_running, sweep, models, tmp_path):
    results = sweep(
        f"model.source={models}/dense.onnx",
        "input_shape=1x32",
        "backend=faulty",
        "backend.fault=raise,abort,memory,disk,hang,wrong,undefined,slow",
        "timeout=5",
    )
    outcomes = {job.removeprefix("faulty-fault_"): r for job, r in results.items()}
    for fault, status, reason in [
        ("raise", "failed", "the converter gave up"),
        ("abort", "failed", "crashed (Aborted)"),
        ("memory", "failed", "for want of memory"),
        ("disk", "failed", "No space left on device"),
        ("hang", "timeout", "Raise `timeout`"),
        ("wrong", "mismatch", "off the source's"),
        ("undefined", "mismatch", "NaN"),
        ("slow", "ok", ""),
    ]:
        assert outcomes[fault].status == status
        assert reason in outcomes[fault].reason
        assert ("latency_p50_ms" in outcomes[fault].metrics) == (status == "ok")
    assert outcomes["onnxruntime"].recommended
    assert "chatter" in (tmp_path / "out/faulty-fault_raise/job.log").read_text()
    assert not any(map(is_running, (tmp_path / "out/faulty-fault_hang/pids").read_text().split()))


def test_a_crash_in_a_shared_round_costs_only_the_job_at_fault(sweep, models):
    overrides = "backend=faulty", "backend.fault=picky", "input_shape=1x32,2x32,3x32"
    results = sweep(f"model.source={models}/dense.onnx", *overrides)
    assert [job for job, result in results.items() if result.status != "ok"] == [
        "faulty-fault_picky-2x32"
    ]


def test_weights_that_change_at_the_same_path_are_rebuilt(sweep, tmp_path):
    text = "(float[1, 64] x) => (float[1, 64] y) { y = MatMul(x, w) }"
    built = []
    for seed in (0, 1):
        (tmp_path / "side.bin").unlink(missing_ok=True)
        model = graph(text, seed=seed, w=(64, 64))
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="side.bin")
        result = sweep(f"model.source={tmp_path}/m.onnx", folder=f"out{seed}")["onnxruntime"]
        assert result.metrics["model_size_mb"] == pytest.approx(64 * 64 * 4 / 1e6, rel=0.05)
        built.append((tmp_path / f"out{seed}/onnxruntime/convert/model.onnx").read_bytes())
    assert built[0] != built[1]


def test_a_folder_takes_its_own_sweep_again_and_no_other(sweep, models, tmp_path):
    overrides = f"model.source={models}/dense.onnx", "input_shape=1x32", "optimization=O1,O2"
    first = sweep(*overrides)
    shutil.rmtree(tmp_path / "out/onnxruntime-O2")
    second = sweep(*overrides)
    assert [first[job].metrics == second[job].metrics for job in first] == [True, True, False]
    with pytest.raises(InputError, match="holds another sweep"):
        sweep(*overrides, "input_shape=2x32")


@pytest.mark.parametrize(
    ("opset", "message"), [(6, "opset 6.*7 or later"), (99, "opset 99.*older")]
)
def test_an_opset_out_of_range_gets_both_versions(sweep, tmp_path, opset, message):
    onnx.save(graph("(float[1] x) => (float[1] y) { y = Relu(x) }", opset), tmp_path / "m.onnx")
    with pytest.raises(InputError, match=message):
        sweep(f"model.source={tmp_path}/m.onnx")


def test_a_shape_that_fails_inside_the_model_stops_before_any_work(sweep, tmp_path):
    text = "(float[N, M] x) => (float[N, 4] y) { y = MatMul(x, w) }"
    onnx.save(graph(text, w=(8, 4)), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="does not run on onnxruntime at input_shape 1x9"):
        sweep(f"model.source={tmp_path}/m.onnx", "input_shape=1x8,1x9")
    assert not (tmp_path / "out").exists()


def test_an_output_of_strings_is_checked_too(sweep, tmp_path):
    onnx.save(
        graph("(float[1, 2] x) => (string[1, 2] y) { y = Cast<to=8>(x) }"), tmp_path / "m.onnx"
    )
    assert sweep(f"model.source={tmp_path}/m.onnx")["onnxruntime"].status == "ok"


def test_a_head_without_weights_is_refused(sweep, models):
    with pytest.raises(InputError, match="no weights for qa_outputs"):
        sweep(f"model.source={models}/classifier", "model.task=question-answering")
