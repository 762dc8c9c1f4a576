"""Extractive question answering, on files in the format of SQuAD 1.1 and 2.0."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, tee
from statistics import fmean
from typing import Any

import numpy as np

from infersweep.backend import Session
from infersweep.digests import digest
from infersweep.errors import InputError, UnsupportedError
from infersweep.manifest import Dataset
from infersweep.shapes import Arrays, Shapes
from infersweep.tasks.base import Examples, Grades, Prediction
from infersweep.tasks.tables import read_text
from infersweep.tasks.text import TextTask

# In tokens, as in Transformers' question-answering example.
MAX_QUESTION, MAX_ANSWER, WINDOW_OVERLAP = 64, 30, 128


@dataclass(frozen=True)
class Question:
    text: str
    context: str
    may_abstain: bool


@dataclass(frozen=True)
class _Window:
    example: int
    tokens: dict[str, list[int]]
    context_offsets: dict[int, tuple[int, int]]
    question_cut: bool


class QuestionAnswering(TextTask):
    main_metric = "f1"
    default_length = 384

    def read(self, dataset: Dataset) -> Examples:
        assert dataset.path is not None
        self.require_tokenizer()
        try:
            squad = json.loads(read_text(dataset.path))
            rows = [
                (_text(qa["question"]), _text(paragraph["context"]), _answers(qa))
                for article in squad["data"]
                for paragraph in article["paragraphs"]
                for qa in paragraph["qas"]
            ]
        except (ValueError, KeyError, TypeError) as error:
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{dataset.path} is not in SQuAD's JSON format ({cause}). It needs "
                '{"data": [{"paragraphs": [{"context": ..., "qas": [{"question": ..., '
                '"answers": [{"text": ...}]}]}]}]}.'
            ) from None
        if not rows:
            raise InputError(f"{dataset.path} holds no questions.")
        may_abstain = "2" in str(squad.get("version")) or any(not row[2] for row in rows)
        rows = rows[: dataset.limit]
        questions = [Question(text.strip(), context, may_abstain) for text, context, _ in rows]
        labels = [answers or [""] for *_, answers in rows]
        return Examples(questions, labels, digest([questions, labels]))

    def predict(self, examples: Examples, session: Session, shapes: Shapes) -> Iterator[Prediction]:
        to_run, to_read = tee(self._windows(examples.inputs, shapes["input_ids"][1]))
        outputs = self.run_tokens(session, (window.tokens for window in to_run))
        pairs = zip(to_read, outputs, strict=True)
        for index, group in groupby(pairs, lambda pair: pair[0].example):
            yield _answer(examples.inputs[index], list(group))

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[list[str]]) -> Grades:
        from transformers.data.metrics.squad_metrics import compute_exact, compute_f1

        pairs = list(zip(predictions, labels, strict=True))
        f1, exact = (
            [float(max(metric(gold, p.answer) for gold in golds)) for p, golds in pairs]
            for metric in (compute_f1, compute_exact)
        )
        return Grades({"f1": fmean(f1), "exact_match": fmean(exact)}, f1)

    def _windows(self, questions: Sequence[Question], length: int) -> Iterator[_Window]:
        room = length - self.tokenizer.num_special_tokens_to_add(pair=True)
        if room < 4:
            raise UnsupportedError(f"{length} tokens cannot hold a question and its context.")
        for index, question in enumerate(questions):
            text = question.text
            while (used := len(self.tokenizer.tokenize(text))) > min(MAX_QUESTION, room // 2):
                text = text[: len(text) * 9 // 10]
            windows = self.tokenize(
                text,
                question.context,
                truncation="only_second",
                max_length=length,
                stride=min(WINDOW_OVERLAP, (room - used) // 2),
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
            )
            for number, offsets in enumerate(windows["offset_mapping"]):
                parts = enumerate(windows.sequence_ids(number))
                context = {token: offsets[token] for token, part in parts if part == 1}
                tokens = {name: values[number] for name, values in windows.items()}
                yield _Window(index, tokens, context, text != question.text)


def _answer(question: Question, windows: Sequence[tuple[_Window, Arrays]]) -> Prediction:
    """The best span of all windows, or none if every window prefers its first token."""
    best, text, abstention = -np.inf, "", np.inf
    for window, output in windows:
        starts, ends = output["start_logits"], output["end_logits"]
        abstention = min(abstention, starts[0] + ends[0])
        if tokens := list(window.context_offsets):
            spans = starts[tokens, None] + ends[None, tokens]
            allowed = np.tril(np.triu(np.ones(spans.shape, bool)), MAX_ANSWER - 1)
            first, last = divmod(int(np.where(allowed, spans, -np.inf).argmax()), len(tokens))
            if spans[first, last] > best:
                best, offsets = spans[first, last], window.context_offsets
                text = question.context[offsets[tokens[first]][0] : offsets[tokens[last]][1]]
    return Prediction(
        "" if question.may_abstain and abstention > best else text,
        length=max(len(window.tokens["input_ids"]) for window, _ in windows),
        truncated=windows[0][0].question_cut,
    )


def _answers(qa: dict[str, Any]) -> list[str]:
    answers = [_text(answer["text"]) for answer in qa["answers"]]
    return [] if qa.get("is_impossible") is True else answers


def _text(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise TypeError(f"{value!r} is not a text")
    return str(value)
