"""Extractive question answering, on SQuAD 1.1 and 2.0 and on tables with their columns."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from infersweep.errors import InputError
from infersweep.manifest import Dataset
from infersweep.serving.classes import softmax
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.formats import read_json
from infersweep.tasks.metrics import moved_probability
from infersweep.tasks.tables import Columns, Row, read_table, selected, text_of
from infersweep.tasks.text import TextTask

_COLUMNS = Columns([["question", "context"]], labels=("answers", "answer"))
_RANDOM_SPAN = 0.05  # about the F1 of a span that is picked at random


class QuestionAnswering(TextTask):
    pipeline = "answers:Answerer"
    main_metric = "f1"
    default_length = 384
    output_names = (("start|begin",), ("(?<![a-z])end|end$",))

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return dict.fromkeys(
            ["start_logits", "end_logits"], TensorSpec("float32", ("batch", "length"))
        )

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """Of the start and of the end: an answer with one of them wrong keeps about half its F1."""
        return fmean(
            moved_probability(softmax(ours[end]), softmax(exact[end])).mean()
            for ours, exact in self.read_outputs(calls)
            for end in (0, 1)
        )

    def served_shapes(self, shapes: Shapes) -> Shapes:
        """A long context is read in windows, of the length that was scored."""
        return shapes

    def answer_text(self, answer: Any, example: Any) -> str:
        return (answer if isinstance(answer, str) else answer[0]) or "no answer"

    def raw_sample(self, shapes: Shapes) -> Any:
        return "the", self.filler(shapes, reserved=5), False

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        path = Path(dataset.path or "")
        content = read_json(path) if path.suffix.lower() == ".json" else None
        if isinstance(content, dict) and "'paragraphs'" in str(content.get("data")):
            rows, version = _squad(path, content), str(content.get("version"))
        else:
            rows, version = read_table(dataset.replace(limit=None), _COLUMNS), ""
        if dataset.label_column == "none" or all(row.label is None for row in rows):
            rows = [replace(row, label=None) for row in rows]
        else:
            rows = [replace(row, label=_answers(row.label, row.place)) for row in rows]
        may_abstain = bool(re.match(r"\D*2(?!\d)", version)) or any(row.label == [] for row in rows)
        rows = selected(rows, dataset)
        texts = [(question.strip(), context) for question, context in (row.texts for row in rows)]
        labels = None if rows[0].label is None else [row.label or [""] for row in rows]
        return Examples([(*pair, may_abstain) for pair in texts], labels)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[list[str]]) -> Grades:
        from transformers.data.metrics.squad_metrics import compute_exact, compute_f1

        pairs = list(zip(predictions, labels, strict=True))
        f1, exact = (
            [float(max(metric(gold, p.answer) for gold in golds)) for p, golds in pairs]
            for metric in (compute_f1, compute_exact)
        )
        # A model that abstains at random is right whenever the question has no answer.
        luck = fmean(not p.answer for p in predictions) * fmean(golds == [""] for golds in labels)
        metrics = {"f1": fmean(f1), "exact_match": fmean(exact)}
        return Grades(metrics, {"f1": f1}, chance=luck + (1 - luck) * _RANDOM_SPAN)


def _squad(path: Path, content: dict[str, Any]) -> list[Row]:
    try:
        return [
            Row(
                f"{path}, question {qa.get('id', qa['question'])}",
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
    if re.match(
        r"""\[?\{['"](text|answer_start)|\[['"].*['"]\]$|\[\]$""", text := text_of(value, place)
    ):
        raise InputError(f"{place}: its answers are a list written as text. Save the data as JSON.")
    return [text] if text.strip() else []
