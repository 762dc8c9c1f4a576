import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.shapes import TensorSpec
from infersweep.source import resolve_source
from infersweep.tasks import task_for
from infersweep.tasks.feeding import run_rows


def load_task(folder):
    model = Model.model_construct(source=str(folder), task=None, revision=None, trust=False)
    return task_for(resolve_source(model))


def read(folder, path, **keys):
    return load_task(folder).read(
        Dataset(**dict.fromkeys(Dataset.model_fields) | keys | {"path": path})
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, fine",1\nNA,0\n'),
        ("a.csv", '\ufeffText , Label\r\n"good, fine",1.0\r\n\r\n,\r\nNA,0.0\r\n'),
        ("a.csv", "Reviews, May\n\nid;sentence;label\n1;good, fine;POSITIVE\n2;NA;negative\n"),
        ("a.tsv", 'label\ttext\n1\t"good, fine"\n0\tNA'),
        ("a.jsonl", '{"text": "good, fine", "label": 1}\n\n{"Text": "NA", "label": "Negative"}\n'),
    ],
)
def test_files_as_people_save_them_read_alike(models, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    examples = read(models / "classifier", tmp_path / name)
    assert (examples.inputs, examples.labels) == ([("good, fine",), ("NA",)], [1, 0])


@given(st.lists(st.text('ab ,;"\n中', min_size=1).map(lambda t: f"x{t}"), min_size=1, max_size=5))
def test_any_text_survives_a_csv(models, tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", "label"], *([text, 0] for text in texts)])
    assert [text for (text,) in read(models / "classifier", path).inputs] == texts


def test_a_stray_quote_in_a_tsv_swallows_no_row(models, tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"good\t1\nbad\t0\nfine"\t1\n')
    assert read(models / "classifier", tmp_path / "a.tsv").labels == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("body,label\ngood,1\n", "dataset.input_columns=NAME"),
        ("text,stars\ngood,1\n", "dataset.label_column=NAME"),
        ("text,label\ngood, fine,1\n", "line 2: 3 fields"),
        ('text,label\n"good,1\nbad,0\n', "line 2: check the quotes"),
        ("text,label\ngood,1\nbad,2\n", "line 3: the label '2' names none"),
        ("text,label\ngood,\n", "line 2: the label ''"),
        ("text,label\n", "no examples"),
        ("", "no examples"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(models, tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read(models / "classifier", tmp_path / "a.csv")


def test_keys_name_columns_and_map_labels(models, tmp_path):
    (tmp_path / "a.csv").write_text("q,a,verdict\ngood,film,yes\nbad,plot,no\nx,y,no\n")
    keys = {"input_columns": ["q", "a"], "label_column": "verdict", "limit": 2}
    examples = read(
        models / "classifier", tmp_path / "a.csv", labels={"yes": "positive", "no": 0}, **keys
    )
    assert (examples.inputs, examples.labels) == ([("good", "film"), ("bad", "plot")], [1, 0])


def test_class_folders_are_matched_by_name_and_taken_in_turn(models, tmp_path):
    for name in ("Tabby_Cat/1.jpg", "Tabby_Cat/2.jpg", "sea lion/1.PNG", "sea lion/.hidden.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    assert read(models / "resnet", tmp_path).labels == [0, 2, 0]


def test_a_missing_image_is_named_before_any_work(models, tmp_path):
    (tmp_path / "a.csv").write_text("image,label\ngone.jpg,dog\n")
    with pytest.raises(InputError, match=r"line 2: cannot read the image.*gone\.jpg"):
        read(models / "resnet", tmp_path / "a.csv")


class Recorder:
    def __init__(self, respond, dims=None, names=("input_ids", "attention_mask")):
        self.inputs = dict.fromkeys(names, TensorSpec("int32", dims))
        self.respond, self.calls = respond, []

    def run(self, inputs):
        self.calls.append(inputs)
        return self.respond(inputs)


def test_a_fixed_session_gets_padding_and_filler_that_is_never_scored():
    session = Recorder(lambda feed: {"sum": feed["input_ids"].sum(axis=1)}, (2, 4), ["input_ids"])
    rows = [{"input_ids": np.arange(n), "unused": np.arange(n)} for n in (2, 3, 4)]
    assert [out["sum"] for out in run_rows(session, rows, {"input_ids": 10})] == [21, 13, 6]
    assert [(list(c), c["input_ids"].shape) for c in session.calls] == [(["input_ids"], (2, 4))] * 2


def test_pairs_keep_their_segments_and_long_rows_are_cut(models):
    names = ("input_ids", "token_type_ids")
    session = Recorder(lambda feed: {"logits": np.zeros((1, 2))}, names=names)
    examples = SimpleNamespace(inputs=[("good", "bad film"), ("good " * 9, "bad")])
    task = load_task(models / "classifier")
    predictions = list(task.predict(examples, session, {"input_ids": (1, 8)}))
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
    rome, first = task.tokenizer.convert_tokens_to_ids(["rome", "[CLS]"])

    def point_at_rome(feed):
        logits = (feed["input_ids"] == rome) * 9.0 + (feed["input_ids"] == first)
        return {"start_logits": logits, "end_logits": logits}

    session = Recorder(point_at_rome)
    predictions = list(task.predict(examples, session, {"input_ids": (1, 16)}))
    assert [prediction.answer for prediction in predictions] == ["Rome", otherwise]
    assert max(call["input_ids"].shape[1] for call in session.calls) == 16
    assert task.grade(predictions, examples.labels).metrics == {"f1": 0.5, "exact_match": 0.5}
