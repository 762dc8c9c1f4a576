"""Our answers are those of Transformers' pipelines and of Sentence Transformers."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import infersweep
from infersweep.backend.targets import environment_python
from support import oracles
from support.oracles import LONG, PAIRS, QUESTIONS, TEXTS, TOKENIZERS
from support.tasks import Recorder, load_task, pipeline_of

pytestmark = [pytest.mark.real, pytest.mark.filterwarnings("ignore:The text was cut")]
each_tokenizer = pytest.mark.parametrize("kind", TOKENIZERS)


@pytest.fixture(scope="module")
def owners(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracles")
    subprocess.run([sys.executable, oracles.__file__, folder], check=True)
    subprocess.run(
        [environment_python("optimum"), "-P", oracles.__file__, folder, "answers"], check=True
    )
    return folder


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def shipped_pipeline(task):
    return pipeline_of(task, task.served_shapes(task.gears({})[0])["input_ids"])


def answers(folder, examples):
    runtime = onnxruntime.InferenceSession(folder / "model.onnx")
    names = [output.name for output in runtime.get_outputs()]
    session = Recorder(lambda feed: dict(zip(names, runtime.run(None, feed), strict=True)))
    task = load_task(folder / "model.onnx")
    session.inputs, pipeline = task.inputs, shipped_pipeline(task)
    return list(map(pipeline.present, pipeline.predict(session, examples)))


@each_tokenizer
def test_entities(owners, kind):
    folder = owners / f"{kind}-tagger"
    for ours, theirs in zip(answers(folder, TEXTS), expected(folder), strict=True):
        assert [[e["entity"], e["start"], e["end"]] for e in ours] == [e[:3] for e in theirs]
        assert [e["score"] for e in ours] == pytest.approx([e[3] for e in theirs], abs=1e-4)


@each_tokenizer
def test_answers(owners, kind):
    folder = owners / f"{kind}-answerer"
    examples = [(*pair, abstains) for abstains in (False, True) for pair in QUESTIONS]
    theirs = [one | {"score": pytest.approx(one["score"], rel=1e-3)} for one in expected(folder)]
    for (_, context, _), ours, own in zip(examples, answers(folder, examples), theirs, strict=True):
        # When it does not align to words, Transformers adds up no scores.
        assert ours == own | ({"score": ours["score"]} if context == oracles.CHINESE else {})


@each_tokenizer
@pytest.mark.parametrize("name", ["embedder", "old-embedder"])
def test_embeddings(owners, kind, name):
    ours = answers(folder := owners / f"{kind}-{name}", [(text,) for text in [*TEXTS, LONG]])
    np.testing.assert_allclose([one["embedding"] for one in ours], expected(folder), atol=1e-5)


@each_tokenizer
def test_reranker_scores(owners, kind):
    ours = answers(folder := owners / f"{kind}-ranker", PAIRS)
    np.testing.assert_allclose([one[0]["score"] for one in ours], expected(folder), atol=1e-4)


def test_published_models_answer_so_once_they_are_shipped(owners, sweep, tmp_path):
    sweep("model=minilm", folder="minilm")
    embed = infersweep.load(tmp_path / "minilm/onnxruntime")
    ours = [embed(text)["embedding"] for text in [*TEXTS, LONG]]
    np.testing.assert_allclose(ours, expected(owners / "minilm"), atol=1e-5)
    sweep("model.source=cross-encoder/ms-marco-MiniLM-L6-v2", folder="reranker")
    rank = infersweep.load(tmp_path / "reranker/onnxruntime")
    ours = [rank(*pair)[0]["score"] for pair in PAIRS]
    np.testing.assert_allclose(ours, expected(owners / "reranker"), atol=1e-3)


@each_tokenizer
def test_texts_are_cut_as_the_tokenizer_cuts_them(owners, kind):
    pipeline = pipeline_of(load_task(owners / f"{kind}-embedder"), (1, 512))
    cases = [*PAIRS, (LONG, LONG), (LONG + " More.", LONG), (LONG,), ("", "one"), ("",)]
    for limit, texts in product([16, 17, 512], cases):
        pipeline.limit = limit
        theirs = pipeline.tokenize(*texts, truncation=True, max_length=limit)
        ours = pipeline.arrays(pipeline.fitted(*texts)[0])
        assert {name: ours[name].tolist() for name in theirs} == dict(theirs)


LONGEST_PAIR = """
import resource, sys
from pathlib import Path
from test_oracles import answers

texts = (sys.argv[2] * 1_000_000)[:1_000_000], (sys.argv[2] * 1_000_000)[1:1_000_001]
for name, more in [("ranker", ()), ("embedder", ()), ("answerer", (False,))]:
    answers(Path(f"{sys.argv[1]}-{name}"), [(*texts, *more)])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


def test_a_pair_of_the_longest_texts_fits_in_2_gb(owners):
    command = [sys.executable, "-c", LONGEST_PAIR, owners / "bpe", "A road, 400km. "]
    assert float(subprocess.check_output(command, cwd=Path(__file__).parent)) < 2
