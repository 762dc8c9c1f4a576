"""Models that could get a wrong verdict, a wrong answer or a false message."""

import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import infersweep
from infersweep.errors import InputError
from infersweep.plan.expansion import plan
from infersweep.results.verdict import succeeded
from infersweep.serving.tensors import RefusedError
from infersweep.tasks.comparator import losses
from infersweep_onnx.sensitivity import rank_layers
from infersweep_onnxruntime.recipes import QuantizerSettings
from support.tiny_models import graph

TOKENS = "int64[N, L] input_ids, int64[N, L] attention_mask"


@pytest.fixture
def saved(tmp_path):
    """Saves a model, and gives the override that names it."""

    def save(text, **weights):
        onnx.save(graph(text, **weights), tmp_path / "m.onnx")
        return f"model.source={tmp_path}/m.onnx"

    return save


def test_made_up_values_that_decide_the_work_are_not_recommended_on(
    manifests, sweep, saved, tmp_path
):
    text = """(float[1, T, 8] steps, int64[1] count) => (float[1, K, 8] y) {
        real = Slice(steps, zero, count, one) y = MatMul(real, w) }"""
    source = saved(text, zero=[0], one=[1], w=(8, 8))
    sweep(source, "input_shape='steps:1x16x8;count:1'")
    assert "the values of count decide how much work" in sweep.verdicts[0].advice
    assert not succeeded(sweep.verdicts)

    (tmp_path / "inputs").mkdir()
    for count in (3, 16):
        np.savez(tmp_path / f"inputs/{count}.npz", steps=np.ones((1, 16, 8)), count=[count])
    real = source, f"dataset.path={tmp_path}/inputs"
    assert sweep(*real, folder="real")["onnxruntime"].recommended
    (job,) = plan(manifests(*real))
    assert [one["count"] for one in job.task.timed_samples(job.request.shapes)] == [16, 3]
    assert "dataset.path=inputs.npz" in infersweep.inspect(tmp_path / "m.onnx").command


def test_a_shape_that_only_follows_from_shapes_decides_nothing(sweep, saved):
    text = "(float[1, 4] x) => (float[1, 4] y) { s = Shape(x) e = Expand(x, s) y = Relu(e) }"
    assert sweep(saved(text))["onnxruntime"].recommended


def test_a_model_that_draws_noise_is_told_so(sweep, saved):
    text = "(float[1, 8] x) => (float[1, 8] y) { n = RandomNormalLike(x) y = Add(x, n) }"
    plain, rewritten = sweep(saved(text), "optimization=none,O1").values()
    assert (plain.recommended, rewritten.status) == (True, "unsupported")
    assert "draws random numbers" in rewritten.reason


def test_a_file_that_is_already_int8_is_judged_as_lossy(sweep, saved):
    text = """(float[4, 8] x) => (float[4, 8] y) {
        q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }"""
    plain, other = sweep(saved(text), "backend=faulty", "backend.fault=wrong").values()
    assert (plain.lossy, plain.recommended, other.status, other.lossy) == (False, True, "ok", True)
    assert ("Lossy and not scored" in other.reason, "already int8" in other.notes[0]) == (
        True,
        True,
    )


def test_a_baseline_that_only_guesses_is_not_recommended(sweep, saved, models, tmp_path):
    body = "e = Gather(table, input_ids) logits = ReduceMean<keepdims=0>(e, a)"
    keys = "model.task=text-classification", f"model.tokenizer={models}/classifier"
    rows = [(["good", "bad", "film", "plot"][n % 4], n // 4 % 10) for n in range(400)]
    for classes, table, label, cells in [
        (1, (24, 1), "score", rows),
        (2, np.float32([[1, 0]] * 24), "label", [("good", 0)] * 199 + [("bad", 1)]),
    ]:
        source = saved(
            f"({TOKENS}) => (float[N, {classes}] logits) {{ {body} }}", table=table, a=[1]
        )
        lines = [f"text,{label}", *(f"{text},{value}" for text, value in cells)]
        (tmp_path / "dev.csv").write_text("\n".join(lines))
        sweep(source, *keys, f"dataset.path={tmp_path}/dev.csv", folder=label)
        assert "no better than guessing" in sweep.verdicts[0].advice


def test_a_fixed_shape_is_held_to_the_unpadded_answer(sweep, saved, models):
    text = f"""({TOKENS}) => (float[N, 2] logits) {{
        e = Gather(table, input_ids) logits = Gather<axis=1>(e, last) }}"""
    keys = "model.task=text-classification", f"model.tokenizer={models}/classifier"
    results = sweep(saved(text, table=(24, 2), last=-1), *keys, "backend=faulty,geared")
    assert [results[name].status for name in ("faulty", "geared")] == ["ok", "mismatch"]


def test_a_decoder_is_padded_with_the_id_that_its_config_names(sweep, saved, models, tmp_path):
    text = f"""({TOKENS}) => (float[N, 2] logits) {{
        p = Equal(input_ids, pad) n = Not(p) c = Cast<to=1>(n) r = Unsqueeze(c, last)
        e = Gather(table, input_ids) m = Mul(e, r) logits = ReduceSum<keepdims=0>(m, a) }}"""
    folder = shutil.copytree(models / "classifier", tmp_path / "tokenizer")
    config = json.loads((folder / "config.json").read_bytes()) | {"pad_token_id": 4}
    (folder / "config.json").write_text(json.dumps(config))
    (tmp_path / "dev.tsv").write_text("text\ngood film\nbad\n")
    source = saved(text, table=(24, 2), pad=4, last=[2], a=[1]), f"model.tokenizer={folder}"
    result = sweep(*source, "backend=geared", f"dataset.path={tmp_path}/dev.tsv")["geared"]
    assert (result.status, result.metrics["agreement"]) == ("ok", 1), result.reason


@pytest.mark.real
def test_a_dynamic_artifact_serves_and_is_checked_at_the_models_length(sweep, models, tmp_path):
    source = f"model.source={models}/classifier", "input_shape=1x8", "baseline=onnxruntime"
    results = sweep(*source, "backend=faulty", "backend.fault=wrong_past_16")
    assert results["faulty-fault_wrong_past_16"].reason.startswith("At 1x64, which it would serve")
    predict, text = infersweep.load(tmp_path / "out"), "good " * 10
    assert predict(text + "bad " * 30) != predict(text + "fine " * 30)
    assert len(predict("weights.npz")) == 2  # a text is a text
    with pytest.raises(RefusedError, match="Cannot read"):
        predict(tmp_path / "weights.npz")


@pytest.mark.real
def test_the_reference_is_plain_and_keys_cover_the_task(manifests, sweep, models, tmp_path):
    for folder, seed in (("scored", 0), ("held_out", 1)):
        np.savez(tmp_path / folder, x=np.random.default_rng(seed).standard_normal((8, 32)))
    data = f"dataset.path={tmp_path}/scored.npz", f"calibration.path={tmp_path}/held_out.npz"
    both = "backend=openvino", "reference.onnx=openvino", "quantization=static_int8"
    _, quantized = sweep(f"model.source={models}/dense.onnx", *data, *both).values()
    assert quantized.metrics["output_max_abs_diff"] > 1e-3
    source = plan(manifests(f"model.source={models}/dense.onnx", data[0]))[0].request.source
    others = replace(source, task="image-classification"), replace(source, config={"n_heads": 2})
    assert len({one.digest for one in (source, *others)}) == 3


def test_auto_ranks_every_kind_of_layer_that_it_quantizes(saved, tmp_path):
    text = """(float[64, 512] x) => (float[64, 8] y) {
        [first] a = Gemm(x, w0) b = Add(a, spike) [fragile] c = Gemm(b, w1)
        [table] e = Gather(t, row) d = Add(c, e) s = Unsqueeze(d, row)
        [cell] all, h = LSTM<hidden_size=8>(s, w, r) y = Squeeze(h, row) }"""
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.standard_normal((512, 512), np.float32) / 23 for n in range(2)}
    weights["w1"][0] = 0
    weights |= {"t": (3, 512), "row": [0], "w": (1, 32, 512), "r": (1, 32, 8)}
    saved(text, spike=np.eye(512, dtype="f")[0] * 500, **weights)
    (tmp_path / "m.onnx").rename(tmp_path / "model.onnx")
    feeds = [{"x": random.standard_normal((64, 512), np.float32)}]
    ranked = rank_layers(
        tmp_path, QuantizerSettings().operators, feeds, lambda calls: losses(calls)[0], 1
    )
    assert (max(ranked, key=ranked.get), set(ranked)) == (
        "fragile",
        {"first", "fragile", "table", "cell"},
    )


def test_outputs_are_read_by_name(sweep, saved, models, tmp_path):
    tokenizer, table = f"model.tokenizer={models}/classifier", np.zeros((24, 2), np.float32)
    table[[5, 6], [0, 1]] = 9  # an answer starts at `good` and ends at `bad`
    text = f"""({TOKENS}) => (float[N, L] end_logits, float[N, L] start_logits) {{
        e = Gather(table, input_ids) start_logits = Gather<axis=2>(e, a)
        end_logits = Gather<axis=2>(e, b) }}"""
    sweep(saved(text, table=table, a=0, b=1), "model.task=question-answering", tokenizer)
    answer = infersweep.load(tmp_path / "out")("who", "the good film bad plot")
    assert answer["answer"] == "good film bad"

    text = f"""({TOKENS}) => (float[N, L, 2] token_embeddings, float[N, 2] sentence_embedding) {{
        token_embeddings = Gather(table, input_ids)
        sentence_embedding = Gather<axis=1>(token_embeddings, second) }}"""
    source = saved(text, table=table, second=1), "model.task=feature-extraction", tokenizer
    (result,) = sweep(*source, folder="embedder").values()
    assert infersweep.load(tmp_path / "embedder")("good bad") == {"embedding": [9, 0]}
    assert "input is arrays: token_embeddings" in result.notes[0]


def test_a_zipmap_is_listed_compared_and_returned(sweep, tmp_path):
    text = """(float[1, 64] x) => (int64[1] label) {
        z = MatMul(x, w) p = Softmax(z) label = ArgMax<axis=1, keepdims=0>(p) }"""
    model = graph(text, w=(64, 3))
    ml = {"domain": "ai.onnx.ml", "classlabels_int64s": [0, 1, 2]}
    model.graph.node.append(helper.make_node("ZipMap", ["p"], ["probability"], **ml))
    model.graph.node.append(helper.make_node("SequenceConstruct", ["z"], ["listed"]))
    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, score))
    model.graph.output.append(helper.make_value_info("probability", maps))
    model.graph.output.append(helper.make_tensor_sequence_value_info("listed", 1, [1, 3]))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, tmp_path / "m.onnx")
    assert infersweep.inspect(tmp_path / "m.onnx").outputs["probability"].dims == ("?", 3)
    _, quantized = sweep(f"model.source={tmp_path}/m.onnx", "quantization=dynamic_int8").values()
    assert quantized.metrics["output_max_abs_diff"] > 0
    assert "listed is a sequence, and is neither checked nor returned" in quantized.notes[-1]
    outputs = infersweep.load(tmp_path / "out")({"x": np.ones((1, 64))})
    assert outputs["probability"].sum() == pytest.approx(1)


def test_a_file_of_many_rows_scores_as_its_rows_do(sweep, models, tmp_path):
    x = np.random.default_rng(0).standard_normal((12, 32))
    np.savez(tmp_path / "all.npz", x=x)
    (tmp_path / "each").mkdir()
    for number, row in enumerate(x):
        np.savez(tmp_path / f"each/{number:02}.npz", x=row[None])
    common = f"model.source={models}/dense.onnx", "quantization=dynamic_int8"
    whole, split, each = (
        sweep(*common, f"dataset.path={tmp_path}/{data}", *shape, folder=f"out{number}").popitem()[
            1
        ]
        for number, (data, *shape) in enumerate(
            [["all.npz"], ["all.npz", "input_shape=1x32"], ["each"]]
        )
    )
    assert (whole.scoring.examples, whole.notes[0].endswith("add input_shape=1x32")) == (1, True)
    assert (split.scoring, split.notes) == (each.scoring, ())
    assert split.metrics["agreement"] == each.metrics["agreement"] < 1


def test_advice_works_when_it_is_followed(sweep, saved, tmp_path):
    text = """(float[?, 16] x, float[1, ?, 8] state) => (float[1, ?, 8] next) {
        steps = Unsqueeze(x, zero) y, next = RNN<hidden_size=8>(steps, w, r, , , state) }"""
    saved(text, zero=[0], w=(1, 8, 16), r=(1, 8, 8))
    _, *words, _ = shlex.split(infersweep.inspect(tmp_path / "m.onnx").command)
    assert sweep(*words)["onnxruntime"].status == "ok"

    source = saved("(string[1] town) => (string[1] y) { y = Identity(town) }")
    towns, data = np.array(["north"], object), f"dataset.path={tmp_path}/a.npz"
    np.savez(tmp_path / "a.npz", town=towns)
    with pytest.raises(InputError, match=r"^\S+a\.npz holds Python objects.*\.astype\(str\)"):
        sweep(source, data, folder="texts")
    np.savez(tmp_path / "a.npz", town=towns.astype(str))
    assert sweep(source, data, folder="texts")["onnxruntime"].recommended


def test_an_empty_axis_is_a_shape_and_its_manifest_runs_again(sweep, saved, tmp_path):
    text = "(float[1, A] x, float[1, B] past) => (float[1, C] y) { y = Concat<axis=1>(past, x) }"
    assert sweep(saved(text), "input_shape='x:1x4;past:1x0'")["onnxruntime"].status == "ok"
    (again,) = sweep(
        f"experiment={tmp_path}/out/onnxruntime/manifest.yaml", folder="again"
    ).values()
    assert (again.status, again.cohort.input_shape) == ("ok", "x:1x4;past:1x0")


def test_a_value_that_an_inputs_type_cannot_hold_is_refused(sweep, saved, tmp_path):
    sweep(saved("(int32[1] x) => (int32[1] y) { y = Neg(x) }"))
    predict = infersweep.load(tmp_path / "out")
    assert predict({"x": [7.0]})["y"] == -7
    for value in (2**31, 0.5, np.nan):
        with pytest.raises(RefusedError, match="int32, which cannot hold"):
            predict({"x": np.array([value])})
