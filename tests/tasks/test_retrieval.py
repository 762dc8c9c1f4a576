"""Searches: reading collections, grading rankings, and catching a model that is wrong."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.model.resolution import resolve_source
from infersweep.plan.expansion import plan
from infersweep.serving.pipeline import Prediction
from infersweep.tasks import task_for
from infersweep.tasks.base import Scored
from infersweep.tasks.data.collections import read_collection
from infersweep.tasks.embeddings import Retrieval
from infersweep.tasks.ranking import Layout
from support.tasks import sentences

DOCUMENTS = list(dict.fromkeys(sentences(70)))[:60]


def beir(folder, queries=12, judged=True):
    """Query n is the text of document 5n, which is its one relevant document."""
    (folder / "qrels").mkdir(parents=True)
    for name, texts in ("corpus", DOCUMENTS), ("queries", DOCUMENTS[::5][:queries]):
        lines = (json.dumps({"_id": f"{name[0]}{n}", "text": t}) for n, t in enumerate(texts))
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    rows = "".join(f"q{n}\tc{5 * n}\t1\n" for n in range(queries))
    if judged:
        (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + rows)
    return folder


def task_and_examples(source, path, **keys):
    model, dataset = Model(source=str(source)), Dataset(path=str(path), **keys)
    task = task_for(resolve_source(model), model, dataset)
    return task, task.read(dataset)


@given(st.integers(0, 10**6), st.integers(2, 40))
def test_ndcg_is_scikit_learns(seed, count):
    chance = np.random.default_rng(seed)
    gains, scores = chance.integers(0, 4, count), chance.random(count)
    ranking = Prediction(list(np.argsort(-scores)[:10]), {"candidates": count})
    grades = Retrieval.grade(None, [ranking], [dict(enumerate(gains))])
    assert grades.metrics["ndcg10"] == pytest.approx(ndcg_score([gains], [scores], k=10))


def test_a_corpus_of_several_chunks_is_ranked_as_a_whole(models, tmp_path):
    task, _ = task_and_examples(models / "embedder", beir(tmp_path))
    vectors, ids = np.random.default_rng(0).normal(size=(2503, 8)), list(map(str, range(2500)))
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    best = np.argsort(-units[:3] @ units[3:].T)[:, :10].astype(str).tolist()
    assert task.rankings(iter(vectors.tolist()), Layout(list("abc"), [ids])) == best


def test_an_embedder_finds_each_querys_own_text(sweep, models, tmp_path):
    given = f"model.source={models}/embedder", f"dataset.path={beir(tmp_path / 'beir')}"
    results = sweep(*given, "quantization=none,dynamic_int8")
    metrics = results["onnxruntime"].metrics
    assert (metrics["ndcg10"], metrics["recall10"], metrics["agreement"]) == (1, 1, 1)
    assert results["onnxruntime-dynamic_int8"].scoring.examples == 12
    assert results["onnxruntime"].cohort.input_shape == "1x32"


def test_a_reranker_is_scored_by_overlap_without_judgements(sweep, models, tmp_path):
    given = f"model.source={models}/ranker", f"dataset.path={beir(tmp_path / 'beir', 4, False)}"
    result = sweep(*given)["onnxruntime"]
    assert (result.scoring.metric, result.metrics["agreement"]) == ("agreement", 1)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_limit_bounds_both_sides_and_keeps_the_judged_documents(tmp_path, seed):
    found = read_collection(Dataset(path=str(beir(tmp_path, 5)), limit=8, seed=seed))
    assert (len(found.queries), len(found.documents)) == (5, 8)
    found = read_collection(Dataset(path=str(tmp_path), limit=3, seed=seed))
    assert sorted(found.documents.values()) == sorted(found.queries)


def grouped(path, size=4):
    """Each query's relevant passage comes first, as people often save them."""
    rows = (f"query {n // size}\t{DOCUMENTS[n]}\t{int(n % size == 0)}\n" for n in range(60))
    path.write_text("query\tpassage\trelevance\n" + "".join(rows))
    return path


@pytest.mark.parametrize("score", [0.5, float("nan")])
def test_a_constant_model_gains_nothing_from_the_files_order(models, tmp_path, score):
    task, examples = task_and_examples(models / "ranker", grouped(tmp_path / "a.tsv"))
    answers = task.answers(iter([Prediction([score])] * 60), examples)
    grades = task.grade(answers, examples.labels)
    assert grades.metrics["ndcg10"] == pytest.approx(grades.chance, abs=0.12)


def test_another_order_of_few_candidates_does_not_agree(models, tmp_path):
    task, examples = task_and_examples(
        models / "ranker", grouped(tmp_path / "a.tsv"), label_column="none"
    )
    scores = random.Random(0).sample(range(60), 60)
    ours, theirs = (
        task.answers((Prediction([sign * score]) for score in scores), examples) for sign in (1, -1)
    )
    answers = ([one.answer for one in side] for side in (ours, theirs))
    scored = Scored(*answers, (), [one.details for one in theirs])
    assert task.agreement(scored).metrics == {"agreement": 0}


def test_a_reranker_gets_keyword_matches_beside_the_judged_documents(models, tmp_path):
    _, examples = task_and_examples(models / "ranker", beir(tmp_path))
    for number, ids in enumerate(examples.layout.candidates):
        assert (len(ids), f"c{5 * number}" in ids) == (20, True)


def test_pairs_with_a_query_each_are_still_correlated(models, tmp_path):
    task, _ = task_and_examples(models / "ranker", grouped(tmp_path / "a.tsv", size=4))
    rows = "".join(f"query {n}\t{DOCUMENTS[n]}\t{n}\n" for n in range(9))
    (tmp_path / "b.tsv").write_text("query\tpassage\tscore\n" + rows)
    pairs, _ = task_and_examples(models / "ranker", tmp_path / "b.tsv")
    assert (task.main_metric, pairs.main_metric) == ("ndcg10", "spearman")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("qrels/test.tsv", "q3\t", "q99\t", "line 5: queries.jsonl has no query"),
        ("qrels/test.tsv", "\t1\n", "x\t1\n", "Check that the ids"),
        ("qrels/test.tsv", "\t1", "\t0", "no document has a relevance"),
        ("corpus.jsonl", '"c7"', '"c8"', "line 9: the id 'c8' is used twice"),
        ("corpus.jsonl", '"text"', '"body"', "needs an _id and a text"),
    ],
)
def test_a_damaged_collection_is_refused(models, tmp_path, file, old, new, message):
    path = beir(tmp_path) / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        task_and_examples(models / "embedder", tmp_path)


@pytest.mark.parametrize(("words", "length"), [(5, 32), (40, 48), (500, 64)])
def test_the_length_comes_from_the_data(manifests, models, cache_dir, tmp_path, words, length):
    """One outlier in 400 is cut, and the model's limit is 64."""
    (tmp_path / "a.tsv").write_text("text\n" + f"{'good ' * words}\n" * 399 + "bad " * 60)
    given = f"model.source={models}/classifier", f"dataset.path={tmp_path}/a.tsv"
    jobs = plan(manifests(*given, f"cache_dir={cache_dir}", "dynamic_dims=[1,2]"))
    assert {job.cohort.input_shape for job in jobs} == {f"1x{length}", f"2x{length}"}
