"""Right artifacts of each task, damaged on purpose. Only the whole ones may meet the goal.

The models look each token up in a table, so that what a damage costs is known. One example in 200
holds the rare class, and one in ten is long.
"""

import json
import random

import numpy as np
import onnx
import pytest
from PIL import Image

from support.tiny_models import WORDS, graph

pytestmark = pytest.mark.real
TOKENS = "int64[N, L] input_ids, int64[N, L] attention_mask"
LOOKUP = "e = Gather(table, input_ids)"
*COMMON, RARE = WORDS.split()


def table(columns, rare=False):
    values = np.random.default_rng(0).standard_normal((5 + len(COMMON) + 1, columns), np.float32)
    values[:5] = 0  # the special tokens
    if rare:
        values[:, -1], values[-1, -1] = -9, 999
    return values


def texts(count=200):
    chance = random.Random(0)
    rows = [
        " ".join(chance.choices(COMMON, k=24 if number % 10 == 5 else chance.randint(3, 8)))
        for number in range(count)
    ]
    return [*rows[:-1], f"{rows[-1]} {RARE}"]


def text_model(folder, models, task, outputs, body, *more, **weights):
    onnx.save(
        graph(f"({TOKENS}) => ({outputs}) {{ {LOOKUP} {body} }}", **weights), folder / "m.onnx"
    )
    return f"model.task={task}", f"model.tokenizer={models}/classifier", "input_shape=1x40", *more


def pairs():
    return [{"text1": a, "text2": b} for a, b in zip(texts(), texts()[::-1], strict=True)]


def classifier(folder, models):
    body = "logits = ReduceSum<keepdims=0>(e, a)"
    weights = {"table": table(3, rare=True), "a": [1]}
    keys = text_model(folder, models, "text-classification", "float[N, 3] logits", body, **weights)
    return keys, [{"text": text} for text in texts()], lambda answer: {"label": answer}


def ranker(folder, models):
    body, weights = "logits = ReduceSum<keepdims=0>(e, a)", {"table": table(1), "a": [1]}
    keys = text_model(folder, models, "text-classification", "float[N, 1] logits", body, **weights)
    return keys, [{"text": text} for text in texts()], lambda answer: {"score": answer[0]}


def tagger(folder, models):
    output, names = "float[N, L, 4] logits", "model.labels=[O,PER,ORG,LOC]"
    body, weights = "logits = Identity(e)", {"table": table(4, rare=True)}
    keys = text_model(folder, models, "token-classification", output, body, names, **weights)
    tags = np.array(["O", "PER", "ORG", "LOC"])[weights["table"].argmax(1)[5:]]
    rows = [{"tokens": text.split()} for text in texts()]
    gold = ({"tags": [tags[WORDS.split().index(word)] for word in row["tokens"]]} for row in rows)
    return keys, rows, lambda _: next(gold)


def answerer(folder, models):
    outputs, weights = "float[N, L] start, float[N, L] end", {"table": table(2), "a": 0, "b": 1}
    body = "start = Gather<axis=2>(e, a) end = Gather<axis=2>(e, b)"
    keys = text_model(folder, models, "question-answering", outputs, body, **weights)
    rows = [{"question": "who", "context": text} for text in texts()]
    return keys, rows, lambda answer: {"answers": [answer]}


def embedder(folder, models):
    output, body = "float[N, L, 4] last_hidden_state", "last_hidden_state = Identity(e)"
    keys = text_model(folder, models, "feature-extraction", output, body, table=table(4))
    return keys, pairs(), lambda answer: {"score": answer}


def images(folder, models):
    text = "(float[N, 3, 4, 4] x) => (float[N, 3] y) { y = ReduceMean<keepdims=0>(x, a) }"
    onnx.save(graph(text, a=[2, 3]), folder / "m.onnx")
    colours = np.random.default_rng(0).integers(50, 200, (200, 3)) * [1, 1, 0]
    colours[-1, -1] = 255
    for number, colour in enumerate(colours.tolist()):
        Image.new("RGB", (4, 4), tuple(colour)).save(folder / f"{number}.png")
    keys = "model.task=image-classification", "model.image={mean:0,std:1}"
    rows = [{"image": f"{number}.png"} for number in range(200)]
    return keys, rows, lambda answer: {"label": answer}


def assert_only_the_whole_ones_pass(results, damages):
    jobs = [result for result in results.values() if result.variant.backend == "damaged"]
    assert len(jobs) == 2 * (1 + len(damages))
    passed = {(r.options["backend.fault"], r.variant.precision) for r in jobs if r.meets_goal}
    assert passed == {("none_0", "fp32"), ("none_0", "fp16")}, {r.job: r.reason for r in jobs}
    assert {result.status for result in jobs} == {"ok", "mismatch"}


def damaged(folder, damages):
    faults = f"backend.fault=none_0,{','.join(damages)}"
    return f"model.source={folder}/m.onnx", "backend=damaged", faults, "precision=fp32,fp16"


@pytest.mark.parametrize(
    ("make", "damages"),
    [
        (classifier, ["zero_1", "swap_0", "swap_1", "rare_0", "long_0"]),
        (ranker, ["zero_0", "long_0", "long_1"]),
        (tagger, ["zero_1", "zero_2", "swap_0", "rare_0", "long_0"]),
        (answerer, ["zero_0", "zero_1", "swap_0", "long_0"]),
        (embedder, ["zero_0", "zero_3", "long_0"]),
        (images, ["zero_0", "swap_0", "rare_0"]),
    ],
)
def test_a_task_with_and_without_labels(sweep, models, tmp_path, make, damages):
    keys, rows, labelled = make(tmp_path, models)
    for name in ("agreement", "labels"):
        (data := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        results = sweep(*damaged(tmp_path, damages), *keys, f"dataset.path={data}", folder=name)
        assert_only_the_whole_ones_pass(results, damages)
        if name == "agreement":
            lines = (tmp_path / name / "onnxruntime/benchmark/predictions.jsonl").read_text()
            answers = (json.loads(line)["answer"] for line in lines.splitlines())
            rows = [row | labelled(answer) for row, answer in zip(rows, answers, strict=True)]


def test_a_bare_onnx_file(sweep, tmp_path):
    text = """(float[1, L, 8] x) => (float[1, L, 6] a, float[1, L, 6] b, int64[1, L, 2] ids) {
        p = MatMul(x, w) s = Sigmoid(p) a = Mul(s, scales) n = Neg(p) t = Sigmoid(n)
        b = Mul(t, scales) v, i = TopK(x, k) ids = Add(i, large) }"""
    weights = {"w": (8, 6), "scales": np.float32([640] * 4 + [1, 1]), "k": [2], "large": [30000, 0]}
    onnx.save(graph(text, **weights), tmp_path / "m.onnx")
    (tmp_path / "data").mkdir()
    for number in range(40):
        x = np.random.default_rng(number).standard_normal((1, 9 if number % 10 == 5 else 4, 8))
        np.savez(tmp_path / f"data/{number}.npz", x=x)
    damages = ["zero_0", "zero_4", "zero_5", "swap_0", "shift_0", "shift_1", "rare_0", "long_0"]
    results = sweep(*damaged(tmp_path, damages), f"dataset.path={tmp_path}/data")
    assert_only_the_whole_ones_pass(results, damages)
