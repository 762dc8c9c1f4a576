"""Data as people save it."""

import csv
import json
import os
import shlex
import subprocess
import sys
import tracemalloc

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from infersweep.compose.manifests import compose
from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.tasks.data.tables import selected
from support.tasks import load_task, read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"good, fine",1\nNA,0\n'),
        ("a.csv", '\ufeffText , Label\r\n"good, fine",1.0\r\n\r\n,\r\nNA,0.0\r\n'),
        ("a.csv", "Reviews, May\n\nid;sentence;label\n1;good, fine;POSITIVE\n2;NA;negative\n"),
        ("a.tsv", 'label\ttext\n1\t"good, fine"\n0\tNA'),
        ("a.jsonl", '{"text": "good, fine", "label": 1}\n\n{"Text": "NA", "label": "Negative"}\n'),
        ("a.json", '{"text": "good, fine", "label": 1}\n{"text": "NA", "label": 0}\n'),
        ("a.json", '{"rows": [{"text": "good, fine", "label": 1}, {"text": "NA", "label": 0}]}'),
        ("a.json", '{"text": {"0": "good, fine", "1": "NA"}, "label": {"0": 1, "1": 0}}'),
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
        ("text,label\n,1\n,0\n", "text is empty in every row"),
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
    (tmp_path / "dog").symlink_to("sea lion")
    (tmp_path / "Tabby_Cat/3.heic").touch()
    examples = read(models / "resnet", tmp_path)
    assert (examples.labels, examples.notes) == (
        [0, 1, 2, 0],
        ("Skipped non-image files: 3.heic.",),
    )


@pytest.mark.parametrize(
    ("model", "content", "message"),
    [
        ("tagger", "word,tag\nrome,B-LOC\n", "no input column"),
        (
            "answerer",
            "question,context,answers\nwho,rome,{'text': ['rome']}\n",
            "Save the data as JSON",
        ),
    ],
)
def test_a_csv_that_cannot_hold_the_task_is_refused(models, tmp_path, model, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read(models / model, tmp_path / "a.csv")


def test_a_missing_image_is_named_before_any_work(models, tmp_path):
    (tmp_path / "a.csv").write_text("image,label\ngone.jpg,dog\n")
    with pytest.raises(InputError, match=r"line 2: cannot read the image.*gone\.jpg"):
        read(models / "resnet", tmp_path / "a.csv")


def test_parquet_reads_as_a_csv_does(models, tmp_path):
    frame = pandas.DataFrame({"Text": ["null", "bad"], "label": [1.0, 0.0]}, index=[7, 3])
    frame.to_parquet(tmp_path / "a.parquet")
    examples = read(models / "classifier", tmp_path / "a.parquet")
    assert (examples.inputs, examples.labels) == ([("null",), ("bad",)], [1, 0])


def test_class_numbers_in_another_order_are_matched_by_their_names(models, tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["positive", "negative"]}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"text": ["good", "bad"], "label": [0, 1]}, metadata=about)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read(models / "classifier", tmp_path / "a.parquet").labels == [1, 0]


def test_a_hub_data_set_gives_its_validation_split_or_says_that_it_has_none(tmp_path):
    script = """if True:
        import datasets
        from infersweep.manifest import Dataset
        from infersweep.tasks.data.tables import Columns, read_table
        kinds = datasets.Features(n=datasets.ClassLabel(names=["no", "yes"]))
        for file, numbers in {"a/train": [0, 0], "a/validation": [1], "b/train": [0]}.items():
            rows = datasets.Dataset.from_dict({"n": numbers}, kinds)
            rows.to_parquet(f"owner/{file}.parquet")  # it loads a folder as it does the Hub's
        for path, split in ("owner/a", None), ("owner/b", None), ("owner/b", "train"):
            table = read_table(Dataset(split=split).replace(path=path), Columns([["n"]]))
            print([row.inputs[0].name for row in table.rows], *table.notes)
    """
    env = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    held_out, only_train, chosen = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=env, text=True
    ).splitlines()
    assert (held_out, chosen) == ("['yes']", "['no']")
    assert only_train.startswith("['no'] owner/b has no validation or test split, so train is")


def test_a_limit_on_sorted_data_is_noted_and_a_seed_samples(models, tmp_path):
    rows = (f"row {n},{int(n >= 50)}" for n in range(100))
    (path := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    assert "only one class" in read(models / "classifier", path, limit=20).notes[0]
    one, same, other = (read(models / "classifier", path, limit=20, seed=s) for s in (1, 1, 2))
    assert one == same != other
    assert (len(set(one.inputs)), set(one.labels), one.notes) == (20, {0, 1}, ())


def test_a_text_past_the_limit_is_refused(models, tmp_path):
    (tmp_path / "a.csv").write_text(f"text,label\n{'x' * 1_000_001},1\n")
    with pytest.raises(InputError, match="line 2: a text has over 1,000,000"):
        read(models / "classifier", tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("io.txt", "-DOCSTART- O\n\nwho I-PER\nin O\nparis I-LOC\nrome I-LOC\n"),
        ("bio.conll", "# id = 1\r\nwho\tNN\tB-PER\r\nin\tX\tO\r\nparis X B-LOC\r\nrome X I-LOC"),
        ("a.jsonl", '{"tokens": ["who", "in", "paris", "rome"], "ner_tags": [1, 0, 3, 4]}'),
        (
            "a.jsonl",
            '{"words": ["who", "in", "paris", "rome"], "tags": ["per", "O", "loc", "loc"]}',
        ),
    ],
)
def test_entities_read_alike_in_every_scheme(models, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    examples = read(models / "tagger", tmp_path / name)
    assert examples.inputs == [("who", "in", "paris", "rome")]
    assert examples.labels == [[("PER", 0, 0), ("LOC", 2, 3)]]


def test_an_entity_that_the_model_lacks_must_be_mapped(models, tmp_path):
    (path := tmp_path / "a.conll").write_text("rome B-CITY\nfilm B-WORK\n")
    with pytest.raises(InputError, match="finds PER, LOC, and no 'CITY'"):
        read(models / "tagger", path)
    assert read(models / "tagger", path, labels={"CITY": "LOC", "WORK": "O"}).labels == [
        [("LOC", 0, 0)]
    ]


@pytest.mark.parametrize(
    "content", ['a,"b, c",4.5\nd,e,1\n', "Score;text1;text2\n4,5;a;b, c\n1;d;e"]
)
def test_scored_pairs_read_with_or_without_a_header(models, tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    examples = read(models / "embedder", tmp_path / "a.csv")
    assert (examples.inputs, examples.labels) == ([("a", "b, c"), ("d", "e")], [4.5, 1])


def test_questions_read_from_the_hubs_flat_form(models, tmp_path):
    rows = [{"question": "who", "context": "rome", "answers": {"text": t}} for t in (["rome"], [])]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    examples = read(models / "answerer", tmp_path / "a.jsonl", limit=1)
    assert (examples.inputs, examples.labels) == ([("who", "rome", True)], [["rome"]])


def test_an_image_that_is_cut_short_is_named_before_any_work(models, tmp_path):
    (tmp_path / "dog").mkdir()
    Image.effect_noise((64, 64), 50).save(file := tmp_path / "dog/a.jpg")
    file.write_bytes(file.read_bytes()[:900])
    with pytest.raises(InputError, match=r"a\.jpg: cannot read the image"):
        read(models / "resnet", tmp_path)


@pytest.mark.parametrize(("version", "abstains"), [("1.2", False), ("2021", False), (2.0, True)])
def test_only_squad_2_lets_a_model_abstain(models, tmp_path, version, abstains):
    paragraph = {"context": "rome", "qas": [{"question": "who", "answers": [{"text": "rome"}]}]}
    content = {"version": version, "data": [{"paragraphs": [paragraph]}]}
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert read(models / "answerer", tmp_path / "a.json").inputs == [("who", "rome", abstains)]


@pytest.mark.parametrize(
    ("model", "name", "content", "message"),
    [
        ("classifier", "a.json", r'[{"text": "a \ud83d", "label": 1}]', "example 1: character 3"),
        ("tagger", "a.jsonl", r'{"tokens": ["\ud83d"]}', "line 1: .* lone surrogate"),
        ("classifier", "a.json", '[{"text": "a"},\n{"text": "b"} {}]', "line 2: not JSON"),
        ("classifier", "a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: not JSON"),
        ("classifier", "a.csv", "text,label\na,1\nb,0\nTotal,1\n", "line 4: the row 'Total'"),
        ("embedder", "a.csv", "a,b,1\nSubtotal:,,1\nc,d,2\n", "line 2: the row 'Subtotal:'"),
        ("embedder", "a.csv", 'a,b,900\nc,d,"1,250"\n', "line 2: .* decimals or thousands"),
        ("tagger", "a.txt", "who,B-PER\nin,O\n", "line 1: it needs a word, then a space"),
        ("tagger", "a.txt", "1 who B-PER O\n2 rome I-PER B-LOC\n", "columns 3, 4.*label_column=3"),
        ("tagger", "a.conllu", "1\twho" + "\t_" * 8, "CoNLL-U, and its last column has no tags"),
    ],
)
def test_what_could_be_misread_is_named(models, tmp_path, model, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read(models / model, tmp_path / name)


def test_a_text_may_be_the_word_total(models, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\ntotal,1\ntotal rubbish,0\n")
    assert read(models / "classifier", tmp_path / "a.csv").labels == [1, 0]


def conll_u(*words):
    return "\n".join("\t".join([number, word, *"_______", misc]) for number, word, misc in words)


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("12 O\nin O\nrome B-LOC\n", {}),
        ("1 12 O\n2 in O\n3 rome B-LOC\n", {}),
        ("7\t0\t12\tO\t-\n7\t1\tin\tO\t-\n7\t2\trome\tB-LOC\t-\n", {}),
        ("1 12 O B-PER\n2 in O O\n3 rome B-LOC O\n", {"label_column": "3"}),
        (
            "# newdoc\n# text = 12 inrome\n"
            + conll_u(
                ("1", "12", "_"),
                ("2-3", "inrome", "_"),
                ("2", "in", "NER=O"),
                ("3", "rome", "SpaceAfter=No|NER=B-LOC"),
            ),
            {},
        ),
    ],
)
def test_conll_columns_that_only_count_are_no_words(models, tmp_path, content, keys):
    (tmp_path / "a.conll").write_text(content)
    examples = read(models / "tagger", tmp_path / "a.conll", **keys)
    assert (examples.inputs, examples.labels) == ([("12", "in", "rome")], [[("LOC", 2, 2)]])


def test_an_empty_file_of_class_names_is_refused(models, tmp_path):
    (tmp_path / "labels.txt").write_text("\n")
    with pytest.raises(InputError, match=r"labels\.txt is empty"):
        load_task(models / "resnet", labels=str(tmp_path / "labels.txt")).options()


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
def test_memory_follows_the_rows_that_are_kept(models, tmp_path, name, seed):
    frame = pandas.DataFrame({"text": [f"{n} {'é]},' * 5000}" for n in range(600)], "label": 1})
    if name == "a.csv":
        frame.to_csv(tmp_path / name, index=False)
    else:
        frame.to_json(tmp_path / name, orient="records", lines=name == "a.jsonl")
    tracemalloc.start()
    examples = read(models / "classifier", tmp_path / name, limit=5, seed=seed)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    numbers = selected(range(600), Dataset(limit=5, seed=seed))
    assert examples.inputs == [(frame.text[n],) for n in numbers]
    assert peak < (tmp_path / name).stat().st_size / 3


def followed(message, tmp_path):
    """The labels that the advice in a message gives, once pasted into a shell."""
    (override,) = shlex.split(message[message.index("'dataset.labels=") :].removesuffix("."))
    return compose(["model.source=m", override], tmp_path)[0].dataset.labels


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["TRUE", "FALSE"], [1, 0]),
        (["1", "2", "3"], [0, 1, 2]),
        (["3", "1.0"], [2, 0]),
        (["-1", "0", "1"], [0, 1, 2]),
        (["it's: {a, b}", "null", "好"], [0, 1, 2]),
        (["dog", "cat"], [1, 0]),
    ],
)
def test_following_the_advice_for_labels_gives_the_right_classes(models, tmp_path, written, meant):
    pandas.DataFrame({"text": "a", "label": written}).to_csv(path := tmp_path / "a.csv")
    task = load_task(models / "classifier")
    task.class_names = ["tabby", "dog", "sea lion"]
    with pytest.raises(InputError) as refusal:
        task.read(Dataset(path=str(path)))
    labels = followed(str(refusal.value), tmp_path)
    assert task.read(Dataset(path=str(path), labels=labels)).labels == meant


def test_labels_that_may_count_from_one_are_noted(models, tmp_path):
    (path := tmp_path / "a.csv").write_text("text,label\na,1\nb,2\n")
    task = load_task(models / "classifier")
    task.class_names = ["bad", "fine", "good"]
    (note,) = task.read(Dataset(path=str(path))).notes
    examples = task.read(Dataset(path=str(path), labels=followed(note, tmp_path)))
    assert (examples.labels, examples.notes) == ([0, 1], ())


def test_following_the_advice_for_entities_maps_them_all(models, tmp_path):
    (path := tmp_path / "a.conll").write_text("rome B-CITY\nfilm B-ŒUVRE\n\nwho B-NULL\n")
    with pytest.raises(InputError) as refusal:
        read(models / "tagger", path, labels={"CITY": "LOC"})
    labels = followed(str(refusal.value), tmp_path)
    assert read(models / "tagger", path, labels=labels).labels == [[("LOC", 0, 0)], []]
