"""Extractive question answering, on SQuAD 1.1 and 2.0 and on tables with their columns."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.serving.classes import softmax
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.data.formats import json_form, read_json
from infersweep.tasks.data.tables import Columns, Table, TableRow, read_table, selected, text_of
from infersweep.tasks.metrics import moved_probability
from infersweep.tasks.text import TextTask

_COLUMNS = Columns([["question", "context"]], labels=("answers", "answer"))
_LIST_AS_TEXT = re.compile(r"""\[?\{['"](text|answer_start)|\[['"].*['"]\]$|\[\]$""")
_RANDOM_SPAN = 0.05  # about the F1 of a span that is picked at random


class QuestionAnswering(TextTask):
    pipeline = "answers:Answerer"
    main_metric = "f1"
    default_length = 384
    output_names = (("start|begin",), ("(?<![a-z])end|end$",))

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        spec = TensorSpec("float32", ("batch", "length"))
        return {"start_logits": spec, "end_logits": spec}

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """Averages start and end: an answer with one of them wrong keeps about half its F1."""
        return fmean(
            moved_probability(softmax(actual[end]), softmax(exact[end])).mean()
            for actual, exact in self.read_outputs(calls)
            for end in (0, 1)
        )

    def served_shapes(self, shapes: Shapes) -> Shapes:
        """A long context is read in windows of the scored length, so nothing longer is served."""
        return shapes

    @property
    def longest_shape(self) -> None:
        """Windows cut nothing off, whatever their length."""

    def answer_text(self, answer: Any, example: Any) -> str:
        return (answer if isinstance(answer, str) else answer[0]) or "no answer"

    def raw_sample(self, shapes: Shapes) -> Any:
        return "the", self.filler(shapes, reserved=5), False

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        path = Path(dataset.path or "")
        is_object = path.suffix.lower() == ".json" and json_form(path) == "object"
        content, version = read_json(path) if is_object else None, ""
        if isinstance(content, dict) and _has_paragraphs(content.get("data")):
            every, version = _squad(path, content), str(content.get("version"))
            table = Table(selected(every, dataset), (), lambda: ((r.place, r.label) for r in every))
        else:
            table = read_table(dataset, _COLUMNS)
        labels, may_abstain = None, bool(re.match(r"\D*2(?!\d)", version))
        if dataset.label_column != "none" and any(row.label is not None for row in table.rows):
            labels = [_answers(row.label, row.place) or [""] for row in table.rows]
            # Decided from the whole file, so that dataset.limit does not change the answers.
            answers = (_answers(label, place) for place, label in table.all_labels())
            may_abstain = may_abstain or not all(answers)
        texts = (row.texts for row in table.rows)
        inputs = [(question.strip(), context, may_abstain) for question, context in texts]
        return Examples(inputs, labels, notes=table.notes)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[list[str]]) -> Grades:
        pairs = list(zip(predictions, labels, strict=True))
        f1, exact = (
            [max(metric(_words(gold), _words(p.answer)) for gold in golds) for p, golds in pairs]
            for metric in (_f1, lambda gold, found: float(gold == found))
        )
        # A model that abstains at random is right whenever the question has no answer.
        luck = fmean(not p.answer for p in predictions) * fmean(golds == [""] for golds in labels)
        metrics = {"f1": fmean(f1), "exact_match": fmean(exact)}
        return Grades(metrics, {"f1": f1}, chance=luck + (1 - luck) * _RANDOM_SPAN)


def _words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, without ASCII punctuation or articles."""
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _f1(gold: list[str], found: list[str]) -> float:
    if not (gold and found):
        return float(gold == found)
    return 2 * (Counter(gold) & Counter(found)).total() / (len(gold) + len(found))


def _has_paragraphs(data: object) -> bool:
    articles = data if isinstance(data, list) else [data]
    return any(isinstance(article, dict) and "paragraphs" in article for article in articles)


def _squad(path: Path, content: dict[str, Any]) -> list[TableRow]:
    try:
        return [
            TableRow(
                f"{path}, question {qa.get('id', ascii(qa['question']))}",
                (qa["question"], paragraph["context"]),
                [] if qa.get("is_impossible") is True else qa.get("answers"),
            )
            for article in content["data"]
            for paragraph in article["paragraphs"]
            for qa in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not in SQuAD's JSON format ({cause}). It needs "
            '{"data": [{"paragraphs": [{"context": ..., "qas": [{"question": ..., '
            '"answers": [{"text": ...}]}]}]}]}.'
        ) from None


def _answers(value: Any, place: str) -> list[str]:
    """SQuAD has a list of answers, the Hub a list of texts, and a spreadsheet one text."""
    if isinstance(value, dict):
        return _answers(value.get("text"), place)
    if isinstance(value, list):
        return [text for part in value for text in _answers(part, place)]
    if _LIST_AS_TEXT.match(text := text_of(value, place)):
        raise InputError(f"{place}: its answers are a list written as text. Save the data as JSON.")
    return [text] if text.strip() else []
