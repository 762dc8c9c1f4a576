"""Classifies images: a table of paths, or a folder for each class."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.classification import Classification
from infersweep.tasks.images import ImageTask, examples_of


class ImageClassification(Classification, ImageTask):
    own_pipeline = "images:ImageClassifier"
    main_metric = "top1"

    def read(self, dataset: Dataset) -> Examples:
        table, pictures = self.read_images(dataset)
        return self.labelled(examples_of(pictures, table.notes), table.rows, dataset)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> Grades:
        grades, pairs = super().grade(predictions, labels), zip(predictions, labels, strict=True)
        top5 = fmean(label in prediction.details["top"] for prediction, label in pairs)
        return replace(grades, metrics=grades.metrics | {"top5": top5})
