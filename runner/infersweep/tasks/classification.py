"""What the classifiers share: matching labels, choosing a class, and counting right answers."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from infersweep.digests import digest
from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.tasks.base import Examples, Grades, Prediction, Task
from infersweep.tasks.tables import Row


class Classifier(Task):
    @cached_property
    def class_names(self) -> list[str]:
        # save_pretrained() leaves out the default of two unnamed classes.
        names = self.source.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return [str(names[key]) for key in sorted(names, key=int)]

    def examples(
        self, inputs: Sequence[Any], content: str, rows: Sequence[Row], dataset: Dataset
    ) -> Examples:
        problem = self.source.config.get("problem_type") or "single_label_classification"
        if len(self.class_names) < 2 or problem != "single_label_classification":
            raise InputError(
                "This model does not choose one class of several (it is a regression or "
                "multi-label model), so it cannot be scored. Leave out dataset.path to time it."
            )
        if rows[0].label is None:
            return Examples(inputs, None, content)
        labels = self._match(rows, dataset)
        return Examples(inputs, labels, digest([content, labels]), 1 / len(self.class_names))

    def choose(self, logits: NDArray[Any]) -> tuple[int, dict[str, Any]]:
        top = np.argsort(-logits, kind="stable")[:5]
        probabilities = softmax(logits)[top].tolist()
        return int(top[0]), {"top": top.tolist(), "probabilities": probabilities}

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> Grades:
        right = [float(p.answer == label) for p, label in zip(predictions, labels, strict=True)]
        return Grades({self.main_metric: fmean(right), **self.metrics(predictions, labels)}, right)

    @abstractmethod
    def metrics(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> dict[str, float]:
        """Those besides the share of right answers."""

    def _match(self, rows: Sequence[Row], dataset: Dataset) -> list[int]:
        """By the model's name for the class, else by a synonym in that name, else by number."""
        by_name, by_synonym = defaultdict(set), defaultdict(set)
        for index, name in enumerate(self.class_names):
            by_name[_plain(name)].add(index)
            for synonym in name.split(","):
                by_synonym[_plain(synonym)].add(index)
        by_number = {str(index): {index} for index in range(len(self.class_names))}
        renamed = {_plain(old): _plain(new) for old, new in (dataset.labels or {}).items()}
        wanted = [renamed.get(label := _plain(row.label or ""), label) for row in rows]
        # Classes named 1 to 5 and numbered 0 to 4: one reading must serve the whole file.
        if set(wanted) <= by_number.keys() and not set(wanted) <= by_name.keys():
            return [int(label) for label in wanted]
        classes = by_synonym | by_name
        if not any(name.isdigit() for name in by_name):
            classes |= by_number
        for row, label in zip(rows, wanted, strict=True):
            if len(found := classes.get(label, ())) != 1:
                raise InputError(
                    f"{row.place}: the label {row.label!r} names {'several' if found else 'none'} "
                    f"of the model's classes ({listing(self.class_names, 8)}). Map it to a name or "
                    f"number, as in 'dataset.labels={{{row.label or 'OLD'}: 0}}'."
                )
        return [min(classes[label]) for label in wanted]


def _plain(label: str) -> str:
    """Spreadsheets turn 1 into 1.0, and folder names turn spaces into underscores."""
    return re.sub(r"^0*(\d+)([.,]0+)?$", r"\1", label.strip()).replace("_", " ").casefold()
