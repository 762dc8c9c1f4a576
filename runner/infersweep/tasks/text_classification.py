"""Classifies single texts or pairs."""

from collections.abc import Iterator
from itertools import tee
from typing import Any

from infersweep.backend import Session
from infersweep.digests import digest
from infersweep.manifest import Dataset
from infersweep.shapes import Shapes
from infersweep.tasks.base import Examples, Prediction
from infersweep.tasks.classification import Classifier
from infersweep.tasks.tables import read_table
from infersweep.tasks.text import TextTask

_USUAL_COLUMNS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    *((name,) for name in ("text", "sentence", "review", "content", "comment", "tweet")),
)


class TextClassification(Classifier, TextTask):
    main_metric = "accuracy"

    def read(self, dataset: Dataset) -> Examples:
        self.require_tokenizer()
        rows = read_table(dataset, _USUAL_COLUMNS)
        texts = [row.inputs for row in rows]
        return self.examples(texts, digest(texts), rows, dataset)

    def predict(self, examples: Examples, session: Session, shapes: Shapes) -> Iterator[Prediction]:
        limit = shapes["input_ids"][1]

        def encode(texts: tuple[str, ...]) -> tuple[Any, int]:
            encoding = self.tokenize(*texts, verbose=False)
            length = len(encoding["input_ids"])
            if length > limit:
                encoding = self.tokenize(*texts, truncation=True, max_length=limit)
            return encoding, length

        to_run, to_report = tee(map(encode, examples.inputs))
        outputs = self.run_tokens(session, (encoding for encoding, _ in to_run))
        for output, (_, length) in zip(outputs, to_report, strict=True):
            yield Prediction(*self.choose(output["logits"]), length, truncated=length > limit)

    def metrics(self, predictions: Any, labels: Any) -> dict[str, float]:
        from sklearn.metrics import f1_score

        answers = [prediction.answer for prediction in predictions]
        return {"f1": float(f1_score(labels, answers, average="macro"))}
