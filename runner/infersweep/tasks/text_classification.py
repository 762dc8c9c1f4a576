"""Classifies single texts or pairs."""

from collections.abc import Sequence

from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples
from infersweep.tasks.classification import Classifier
from infersweep.tasks.tables import TEXT_COLUMNS, read_table
from infersweep.tasks.text import TextTask


class TextClassification(Classifier, TextTask):
    pipeline = "text:TextClassifier"
    main_metric = "accuracy"

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        rows = read_table(dataset, TEXT_COLUMNS)
        return self.labelled(Examples([row.texts for row in rows]), rows, dataset)

    def metrics(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> dict[str, float]:
        from sklearn.metrics import f1_score

        answers = [prediction.answer for prediction in predictions]
        return {"f1": float(f1_score(labels, answers, average="macro"))}
