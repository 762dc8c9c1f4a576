"""What the classifiers share: naming classes, matching labels, and counting right answers."""

import re
import unicodedata
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from numpy.typing import NDArray

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.serving.classes import softmax
from infersweep.serving.pipeline import Outputs, Prediction
from infersweep.serving.tensors import TensorSpec
from infersweep.tasks.base import Examples, Grades, Task
from infersweep.tasks.distances import moved_probability
from infersweep.tasks.formats import NamedNumber, read_text
from infersweep.tasks.tables import Row, text_of


class Labelled(Task):
    class_axis = 1

    @cached_property
    def class_names(self) -> list[str]:
        given, own = self.model.labels, self.source.config.get("id2label") or {}
        if isinstance(given, str):
            given = tuple(
                filter(None, map(str.strip, read_text(Path(given).expanduser()).splitlines()))
            )
        count = self.own_class_count()
        if given and count not in (None, len(given)):
            raise InputError(f"model.labels names {len(given)} classes, and the model has {count}.")
        if not (given or count):
            raise InputError("The file does not say how many classes it has. Give model.labels.")
        names = given or [own[key] for key in sorted(own, key=int) if len(own) == count]
        return [str(name) for name in names] or [f"LABEL_{n}" for n in range(count or 0)]

    def own_class_count(self) -> int | None:
        named = len(self.source.config.get("id2label") or ())
        if not self.source.header:
            return named or 2  # save_pretrained() leaves out the default of two unnamed classes
        return (
            next(iter(self.source.header.outputs.values())).fixed(self.class_axis) or named or None
        )

    def options(self) -> dict[str, Any]:
        return super().options() | {"classes": self.class_names}

    def probabilities(self, outputs: Outputs) -> NDArray[Any]:
        is_given = self.source.header and self.source.header.gives_probabilities
        scores = outputs[0].reshape(-1, len(self.class_names))
        return scores if is_given else softmax(scores)

    def label_text(self, label: object, place: str) -> str:
        """A data set's name for its class, unless the model has no names to match it with."""
        is_unnamed = all(re.fullmatch(r"LABEL_\d+", name) for name in self.class_names)
        if isinstance(label, NamedNumber):
            return str(label.number) if is_unnamed else label.name
        return text_of(label, place)


class Classifier(Labelled):
    def options(self) -> dict[str, Any]:
        activation = "softmax" if self.chooses_one else "sigmoid"
        config = self.source.config  # a CrossEncoder names its activation in one of two places
        own = (
            config.get("sentence_transformers"),
            config.get("sbert_ce_default_activation_function"),
        )
        is_regression = config.get("problem_type") == "regression" or (
            not self.chooses_one and "Identity" in str(own)
        )
        if is_regression or (self.source.header and self.source.header.gives_probabilities):
            activation = "none"
        return super().options() | {"activation": activation, "chooses_one": self.chooses_one}

    def expected_loss(self, ours: Outputs, exact: Outputs) -> float:
        if not self.chooses_one:
            return self.drift(ours, exact)
        return float(moved_probability(*map(self.probabilities, (ours, exact))).mean())

    def answer_text(self, answer: Any, example: Any) -> str | None:
        return self.class_names[int(answer)] if self.chooses_one else None

    def agreement(self, answer: Any, baseline: Any) -> float:
        if self.chooses_one:
            return super().agreement(answer, baseline)
        gap = max(abs(a - b) / max(1, abs(b)) for a, b in zip(answer, baseline, strict=True))
        return round(max(0.0, float(1 - gap)), 6)

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return {"logits": TensorSpec("float32", ("batch", len(self.class_names)))}

    @property
    def chooses_one(self) -> bool:
        problem = self.source.config.get("problem_type") or "single_label_classification"
        return len(self.class_names) > 1 and problem == "single_label_classification"

    def labelled(self, examples: Examples, rows: Sequence[Row], dataset: Dataset) -> Examples:
        if rows[0].label is None:
            return examples
        if not self.chooses_one:
            raise InputError(
                "This model does not choose one class of several (it is a regression or "
                "multi-label model), so labels cannot score it. Add dataset.label_column=none."
            )
        labels, notes = self._match(rows, dataset), [*examples.notes]
        if len(set(labels)) == 1 and dataset.limit:
            notes.append(
                f"The {len(labels)} scored examples hold only one class, "
                f"{self.class_names[labels[0]]}. Add dataset.seed=0 to sample from the whole file."
            )
        chance = 1 / len(self.class_names)
        return Examples(examples.inputs, labels, examples.contents, chance, tuple(notes))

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
            by_name[plain(name)].add(index)
            for synonym in re.split(r",|(?<=\d{4})\s", name):  # an id may come before the names
                by_synonym[plain(synonym)].add(index)
        by_number = {str(index): {index} for index in range(len(self.class_names))}
        renamed = {plain(old): plain(new) for old, new in (dataset.labels or {}).items()}
        written = [self.label_text(row.label, row.place) for row in rows]
        wanted = [renamed.get(label, label) for label in map(plain, written)]
        # Classes named 1 to 5 and numbered 0 to 4: one reading must serve the whole file.
        if set(wanted) <= by_number.keys() and not set(wanted) <= by_name.keys():
            return [int(label) for label in wanted]
        classes = by_synonym | by_name
        if not any(name.isdigit() for name in by_name):
            classes |= by_number
        for row, text, label in zip(rows, written, wanted, strict=True):
            if len(found := classes.get(label, ())) != 1:
                raise InputError(
                    f"{row.place}: the label {text!r} names {'several' if found else 'none'} "
                    f"of the model's classes ({listing(self.class_names, 8)}). Map it to a name or "
                    f"number, as in 'dataset.labels={{{text or 'OLD'}: 0}}'."
                )
        return [min(classes[label]) for label in wanted]


def plain(label: str) -> str:
    """Spreadsheets turn 1 into 1.0, and folder names split accents off and have underscores."""
    text = unicodedata.normalize("NFKC", label).strip().replace("_", " ").casefold()
    return re.sub(r"^0*(\d+)([.,]0+)?(e\+0+)?$", r"\1", text)
