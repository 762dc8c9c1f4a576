"""From examples to predictions and grades, around sessions that record what they are fed."""

import json
import shutil
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import spearmanr

from infersweep.errors import InputError
from infersweep.manifest import ImageSettings
from infersweep.serving.host import meets
from infersweep.serving.pipeline import Prediction
from infersweep.serving.spans import spans
from infersweep.serving.tensors import RefusedError
from support.tasks import Recorder, load_task, pipeline_of, read
from support.tiny_models import WORDS, graph


def test_rows_go_to_the_smallest_gear_and_filler_is_never_scored(models):
    session = Recorder(lambda feed: {"logits": feed["attention_mask"][:, 3:5]})
    pipeline = pipeline_of(load_task(models / "classifier"), (2, 8), gears=[(2, 8), (2, 5)])
    texts = [("good",), ("good bad film a",), ("good bad",)]
    predictions = list(pipeline.predict(session, texts))
    assert [call["input_ids"].shape for call in session.calls] == [(2, 8), (2, 5)]
    assert session.calls[0]["attention_mask"].sum(1).tolist() == [3, 6]
    assert [prediction.length for prediction in predictions] == [3, 6, 4]


def test_pairs_keep_their_segments_and_long_rows_are_cut(models):
    session = Recorder(lambda feed: {"logits": np.zeros((1, 2))})
    pipeline = pipeline_of(load_task(models / "classifier"), (1, 8))
    predictions = list(pipeline.predict(session, [("good", "bad film"), ("good " * 9, "bad")]))
    assert session.calls[0]["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]
    assert session.calls[1]["input_ids"].shape == (1, 8)
    assert [prediction.truncated for prediction in predictions] == [False, True]


@pytest.mark.parametrize(("version", "otherwise"), [("v2.0", ""), ("1.1", "the")])
def test_an_answer_is_found_in_a_late_window(models, tmp_path, version, otherwise):
    def paragraph(context):
        return {"context": context, "qas": [{"question": "where", "answers": [{"text": "Rome"}]}]}

    paragraphs = [paragraph("the film " * 40 + "in Rome a plot"), paragraph("the film")]
    path = tmp_path / "squad.json"
    path.write_text(json.dumps({"version": version, "data": [{"paragraphs": paragraphs}]}))
    task, examples = load_task(models / "answerer"), read(models / "answerer", path)
    pipeline = pipeline_of(task, (1, 16))
    rome, first = pipeline.tokenizer.convert_tokens_to_ids(["rome", "[CLS]"])

    def point_at_rome(feed):
        logits = (feed["input_ids"] == rome) * 9.0 + (feed["input_ids"] == first)
        return {"start_logits": logits, "end_logits": logits}

    session = Recorder(point_at_rome)
    predictions = list(pipeline.predict(session, examples.inputs))
    assert [prediction.answer for prediction in predictions] == ["Rome", otherwise]
    assert max(call["input_ids"].shape[1] for call in session.calls) == 16
    assert task.grade(predictions, examples.labels).metrics == {"f1": 0.5, "exact_match": 0.5}


def test_embeddings_are_pooled_as_the_model_says_and_without_padding(models, tmp_path):
    folder = shutil.copytree(models / "embedder", tmp_path / "model")
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    session = Recorder(lambda feed: {"last_hidden_state": np.arange(1.0, 9).reshape(1, 8, 1)})
    for source, expected in [(folder, [1, 3]), (models / "embedder", [2])]:
        pipeline = pipeline_of(load_task(source), (1, 8), gears=[(1, 8)])
        assert next(pipeline.predict(session, [("good",)])).answer == expected


@pytest.mark.parametrize(
    ("recipe", "corner", "centre"), [({"pad": True}, -1, 1), ({"crop": 0.5}, 1, 1), ({}, -1, 1)]
)
def test_an_image_is_fitted_as_the_manifest_says(models, recipe, corner, centre):
    image = Image.new("L", (64, 32))
    image.paste(255, (16, 0, 48, 32))
    task = load_task(models / "resnet", image=ImageSettings(mean=0.5, std=0.5, **recipe))
    (row,) = pipeline_of(task, (1, 3, 8, 8)).encode(image)
    assert row.arrays["pixel_values"][:, [0, 4], [0, 4]].tolist() == [[corner, centre]] * 3


def test_a_size_in_the_manifest_is_the_size_that_is_scored(models):
    task = load_task(models / "resnet", image=ImageSettings(size=48))
    (row,) = pipeline_of(task, task.gears({})[0]["pixel_values"]).encode(Image.new("RGB", (9, 9)))
    assert row.arrays["pixel_values"].shape == (3, 48, 48)


def test_a_model_without_a_mask_is_never_padded(models, tmp_path):
    text = """(int64[N, L] ids) => (float[N, 2] y) {
        e = Gather(t, ids) \n y = ReduceMean<keepdims=0>(e, a) }"""
    onnx.save(graph(text, t=(30, 2), a=[1]), tmp_path / "m.onnx")
    task = load_task(
        tmp_path / "m.onnx", task="text-classification", tokenizer=f"{models}/classifier"
    )
    with pytest.raises(RefusedError, match="serves 1x8, not 1x3"):
        next(pipeline_of(task, (1, 8), gears=[(1, 8)]).batches([("good",)]))


def test_an_exif_rotation_is_applied(models, tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    pipeline = pipeline_of(load_task(models / "resnet"), (1, 3, 32, 32))
    (rotated,), (upright,) = map(pipeline.encode, (tmp_path / "a.png", image.convert("RGB")))
    np.testing.assert_array_equal(rotated.arrays["pixel_values"], upright.arrays["pixel_values"])


@given(st.lists(st.tuples(st.sampled_from(["O", "PER", "LOC"]), st.integers(1, 3)), max_size=6))
def test_spans_read_back_from_bio_and_bioes(runs):
    bio, bioes, expected = [], [], []
    for kind, length in runs:
        if kind != "O":
            expected.append((kind, len(bio), len(bio) + length - 1))
        places = "S" if length == 1 else "B" + "I" * (length - 2) + "E"
        bio += ["O" if kind == "O" else f"{'I' if n else 'B'}-{kind}" for n in range(length)]
        bioes += ["O" if kind == "O" else f"{place}-{kind}" for place in places]
    assert spans(bio) == spans(bioes) == expected


@given(st.integers(0, 99))
def test_each_examples_score_averages_to_the_metric(models, seed):
    ours, gold = np.random.default_rng(seed).integers(0, 4, (2, 30)).tolist()
    grades = load_task(models / "embedder").grade(list(map(Prediction, ours)), gold)
    assert np.mean(grades.scores["spearman"]) == pytest.approx(spearmanr(ours, gold).statistic)
    assert np.mean(grades.scores["spearman"]) == pytest.approx(grades.metrics["spearman"])
    found, wanted = ([[("PER", n, n) for n in range(k)] for k in ks] for ks in (ours, gold))
    grades = load_task(models / "tagger").grade(list(map(Prediction, found)), wanted)
    f1 = 2 * sum(map(min, ours, gold)) / (sum(ours) + sum(gold))
    assert (np.mean(grades.scores["f1"]), grades.metrics["f1"]) == pytest.approx((f1, f1))


def test_what_a_cpu_needs():
    needs = ["avx2", "avx_vnni or avx512_vnni", "no avx512f", "no avx2"]
    assert [meets({"avx2", "avx512_vnni"}, need) for need in needs] == [True, True, True, False]
    assert not meets({"avx2"}, needs[1])


@given(st.integers(0, 30), st.integers(0, 30), st.integers(4, 20), st.booleans())
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(models, first, second, limit, from_left):
    pipeline = pipeline_of(load_task(models / "classifier"), (1, limit))
    pipeline.tokenizer.truncation_side = "left" if from_left else "right"
    words = WORDS.split() * 2
    pair = " ".join(words[:first]), " ".join(words[3 : 3 + second])
    (row,), theirs = (
        pipeline.encode(pair),
        pipeline.tokenizer(*pair, truncation=True, max_length=limit),
    )
    assert {name: row.arrays[name].tolist() for name in theirs} == dict(theirs)
    assert row.context == len(pipeline.tokenizer(*pair)["input_ids"])


@pytest.mark.parametrize("model", ["classifier", "embedder", "tagger", "answerer"])
def test_a_lone_surrogate_is_refused_by_name(models, model):
    with pytest.raises(RefusedError, match=r"character 2 .*ud83d.*lone surrogate"):
        pipeline_of(load_task(models / model), (1, 8)).example("a\ud83d", "b")


def test_the_options_of_an_old_export_still_serve(models):
    task = load_task(models / "embedder")
    old = {"trusted": False, "pads": True, "pad_id": 0, "segments": True, "normalise": False}
    task.options = lambda: old | {"pooling": ["max_tokens", "cls_token"]}
    session = Recorder(lambda feed: {"last_hidden_state": np.arange(1.0, 4).reshape(1, 3, 1)})
    assert next(pipeline_of(task, (1, 8)).predict(session, [("good",)])).answer == [1, 3]


@pytest.mark.parametrize(
    ("changes", "timed", "served"),
    [
        ({}, 64, 64),
        ({"sentence_bert_config.json": {"max_seq_length": 20}}, 20, 20),
        ({"sentence_bert_config.json": {"max_seq_length": 99}}, 64, 64),
        ({"config.json": {"max_position_embeddings": None}}, 128, 128),
        (
            {
                "config.json": {"max_position_embeddings": -1},
                "tokenizer_config.json": {"model_max_length": 300},
            },
            128,
            300,
        ),
    ],
)
def test_the_length_that_is_served_is_the_owners(models, tmp_path, changes, timed, served):
    folder = shutil.copytree(models / "embedder", tmp_path / "model")
    for name, settings in changes.items():
        before = json.loads(file.read_text()) if (file := folder / name).exists() else {}
        file.write_text(json.dumps(before | settings))
    (shapes,) = (task := load_task(folder)).gears({})
    assert (shapes["input_ids"][1], task.served_shapes(shapes)["input_ids"][1]) == (timed, served)


def test_a_dense_module_is_refused_unless_the_graph_holds_it(models, tmp_path):
    folder = shutil.copytree(models / "embedder", tmp_path / "model")
    modules = [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    text = """(int64[N, L] input_ids) => (float[N, L, 2] states, float[N, 2] sentence_embedding) {
        states = Gather(t, input_ids) \n sentence_embedding = ReduceMax<keepdims=0>(states, a) }"""
    onnx.save(graph(text, t=(30, 2), a=[1]), folder / "model.onnx")
    assert "needs a Dense module" in load_task(folder).only_arrays
    assert not (task := load_task(folder / "model.onnx")).only_arrays
    session = Recorder(lambda feed: {"sentence_embedding": np.array([[3.0, 4]])}, ["input_ids"])
    assert next(pipeline_of(task, (1, 8)).predict(session, [("good",)])).answer == [3, 4]


@pytest.mark.skipif(bool(find_spec("sentencepiece")), reason="sentencepiece is installed")
def test_a_tokenizer_that_is_only_a_model_file_names_its_package(models, tmp_path):
    (tmp_path / "sentencepiece.bpe.model").write_bytes(b"\n")
    (tmp_path / "config.json").write_text('{"model_type": "xlm-roberta"}')
    task = load_task(models / "classifier", tokenizer=str(tmp_path))
    with pytest.raises(InputError, match="pip install sentencepiece"):
        task.require_pipeline()
    with pytest.raises(RefusedError, match="pip install sentencepiece"):
        pipeline_of(task, (1, 8))


GREYS = np.arange(0, 256, 4, np.uint8).reshape(8, 8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("a.png", Image.fromarray(GREYS * np.uint16(257))),
        ("a.pgm", Image.fromarray(GREYS * np.uint16(257))),
        ("a.tiff", Image.fromarray((GREYS * np.uint16(257)).astype(">u2"))),
        ("a.tiff", Image.fromarray(GREYS.astype(np.int32))),
        ("a.tiff", Image.fromarray(GREYS / np.float32(255))),
        ("a.tiff", Image.fromarray(GREYS).convert("CMYK")),
        ("a.png", Image.fromarray(GREYS).convert("P")),
        ("a.png", Image.fromarray(GREYS).convert("LA")),
    ],
)
def test_an_image_reads_alike_in_every_mode(models, tmp_path, name, image):
    image.save(tmp_path / name)
    task = load_task(models / "resnet", image=ImageSettings(mean=0, std=1))
    (row,) = pipeline_of(task, (1, 3, 8, 8)).encode(tmp_path / name)
    np.testing.assert_allclose(row.arrays["pixel_values"] * 255, [GREYS] * 3, atol=1e-3)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (GREYS * np.float32(10), "from 0 to 2520, and it does not say which value is white"),
        (np.dstack([GREYS * 0] * 3 + [GREYS]), "only in its transparency"),
    ],
)
def test_an_image_that_would_be_blank_is_named_before_any_work(models, tmp_path, pixels, message):
    (tmp_path / "dog").mkdir()
    Image.fromarray(pixels).save(tmp_path / "dog/a.tiff")
    with pytest.raises(InputError, match=rf"a\.tiff: .*{message}"):
        read(models / "resnet", tmp_path)
