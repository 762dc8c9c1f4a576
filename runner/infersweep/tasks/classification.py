"""What the classifiers share: naming classes, matching labels, and counting right answers."""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.serving.classes import softmax
from infersweep.serving.pipeline import Outputs, Prediction
from infersweep.serving.tensors import Arrays, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored, Task
from infersweep.tasks.data.formats import NamedNumber, read_lines
from infersweep.tasks.data.tables import TableRow, text_of
from infersweep.tasks.metrics import macro_f1_scores, moved_probability, number_agreements

MOST_ADVISED = 30  # labels in one suggested dataset.labels


class Labelled(Task):
    class_axis = 1
    output_names = (("logit", "prob|score|softmax|pred"),)

    @cached_property
    def class_names(self) -> list[str]:
        given, id2label = self.model.labels, self.source.config.get("id2label") or {}
        if isinstance(given, str):
            file = Path(given).expanduser()
            if not (given := tuple(filter(None, map(str.strip, read_lines(file))))):
                raise InputError(f"model.labels: {file} is empty. Write one class a line.")
        count = self.declared_class_count()
        if given and count not in (None, len(given)):
            raise InputError(f"model.labels names {len(given)} classes, and the model has {count}.")
        if not (given or count):
            raise InputError("The file does not say how many classes it has. Give model.labels.")
        names = given or [id2label[n] for n in sorted(id2label, key=int) if len(id2label) == count]
        return [str(name) for name in names] or [f"LABEL_{n}" for n in range(count or 0)]

    def declared_class_count(self) -> int | None:
        named = len(self.source.config.get("id2label") or ())
        if not self.source.header:
            return named or 2  # save_pretrained() leaves out the default of two unnamed classes
        return self.source.header.outputs[self.outputs[0]].fixed(self.class_axis) or named or None

    @property
    def gives_probabilities(self) -> bool:
        header = self.source.header
        return bool(header and self.outputs[0] in header.probability_outputs)

    def options(self) -> dict[str, Any]:
        return super().options() | {"classes": self.class_names}

    def probabilities(self, outputs: Outputs) -> NDArray[Any]:
        scores = outputs[0].reshape(-1, len(self.class_names))
        return scores if self.gives_probabilities else softmax(scores)

    def label_text(self, label: object, place: str) -> str:
        """The label as text. A data set's class gives its name, or its number for LABEL_n."""
        is_unnamed = all(re.fullmatch(r"LABEL_\d+", name) for name in self.class_names)
        if isinstance(label, NamedNumber):
            return str(label.number) if is_unnamed else label.name
        return text_of(label, place)


class Classification(Labelled):
    def options(self) -> dict[str, Any]:
        activation = "softmax" if self.chooses_one else "sigmoid"
        if self.source.config.get("problem_type") == "regression" or self.gives_probabilities:
            activation = "none"
        return super().options() | {"activation": activation, "chooses_one": self.chooses_one}

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        if not self.chooses_one:
            return self.drift(calls)
        pairs = (map(self.probabilities, pair) for pair in self.read_outputs(calls))
        return fmean(moved_probability(*pair).mean() for pair in pairs)

    def answer_text(self, answer: Any, example: Any) -> str | None:
        return self.class_names[int(answer)] if self.chooses_one else None

    def agreement(self, scored: Scored) -> Grades:
        if not self.chooses_one:
            return Grades.of(agreement=number_agreements(scored.answers, scored.baseline))
        by_class = _macro_f1_scores(scored.answers, scored.baseline)
        return Grades.of(**super().agreement(scored).scores, agreement_f1=by_class)

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return {"logits": TensorSpec("float32", ("batch", len(self.class_names)))}

    @property
    def chooses_one(self) -> bool:
        problem = self.source.config.get("problem_type") or "single_label_classification"
        return len(self.class_names) > 1 and problem == "single_label_classification"

    def labelled(self, examples: Examples, rows: Sequence[TableRow], dataset: Dataset) -> Examples:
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
        elif self._may_count_from_one(rows, labels) and not dataset.labels:
            notes.append(
                "No label is 0, and the labels were read as class numbers that count from 0. If "
                f"they count from 1, {self._advice_for_one_based()}"
            )
        return Examples(examples.inputs, labels, examples.contents, tuple(notes))

    def _may_count_from_one(self, rows: Sequence[TableRow], labels: Sequence[int]) -> bool:
        """Class 0 may be absent by chance, so about half of the other classes must be present."""
        pairs = zip(rows, labels, strict=True)
        are_numbers = all(plain(str(row.label)) == str(label) for row, label in pairs)
        covers_many = 2 * len(set(labels)) >= len(self.class_names) - 1
        return are_numbers and 0 not in labels and covers_many

    def _advice_for_one_based(self) -> str:
        if (count := len(self.class_names)) > MOST_ADVISED:
            return "subtract 1 from every label in the file."
        return f"add {label_map({str(n + 1): n for n in range(count)})}."

    def _advice(self, found: dict[str, set[int]], dataset: Dataset) -> str:
        """Suggests one map for the whole file: remapping one label could misread the others."""
        count, given = len(self.class_names), dataset.labels or {}
        texts = list({plain(text): text.strip() for text in found}.values())
        if "" in texts:
            return "Give every row a label."
        free: Sequence[int]
        if {*map(plain, texts)} <= {str(n + 1) for n in range(count)}:
            return f"The labels seem to count from 1. If so, {self._advice_for_one_based()}"
        if len(texts) <= count and all(re.fullmatch(r"-?\d+", plain(text)) for text in texts):
            wrong, free = sorted(texts, key=lambda text: int(plain(text))), range(count)
        else:
            wrong = sorted({text.strip() for text, matches in found.items() if len(matches) != 1})
            taken = {min(matches) for matches in found.values() if len(matches) == 1}
            free = [n for n in range(count) if n not in taken] or [0]
        pairs = {**given, **dict(zip(wrong[:MOST_ADVISED], cycle(free)))}
        return f"Correct it, or map the labels to classes. Check each pair: {label_map(pairs)}."

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[int]) -> Grades:
        """Accuracy alone would hide the loss of a rare class, so a variant must keep F1 too."""
        answers = [prediction.answer for prediction in predictions]
        right = [float(answer == label) for answer, label in zip(answers, labels, strict=True)]
        grades = Grades.of(**{self.main_metric: right}, f1=_macro_f1_scores(answers, labels))
        if len(set(labels)) == 1:
            return replace(grades, chance=1 / len(self.class_names))
        # Chance is what the same answers would score if shuffled, as in Cohen's kappa.
        p, q = (np.bincount(s, minlength=len(self.class_names)) / len(s) for s in (answers, labels))
        chance = float(p @ q)
        variance = max(0.0, float(chance + chance**2 - (p * q) @ (p + q)))
        return replace(grades, chance=chance, variance=variance)

    def _match(self, rows: Sequence[TableRow], dataset: Dataset) -> list[int]:
        """Each row's class, found by its name, by a synonym in that name, or by its number."""
        by_name, by_synonym = defaultdict(set), defaultdict(set)
        for index, name in enumerate(self.class_names):
            by_name[plain(name)].add(index)
            for synonym in re.split(r",|(?<=\d{4})\s", name):  # as in "n01440764 tench, Tinca"
                by_synonym[plain(synonym)].add(index)
        by_number = {str(index): {index} for index in range(len(self.class_names))}
        renamed = {plain(old): plain(new) for old, new in (dataset.labels or {}).items()}
        written = [self.label_text(row.label, row.place) for row in rows]
        wanted = [renamed.get(label, label) for label in map(plain, written)]
        # Classes may be named 1 to 5 and numbered 0 to 4, so decide once for the whole file.
        if set(wanted) <= by_number.keys() and not set(wanted) <= by_name.keys():
            return [int(label) for label in wanted]
        classes = by_synonym | by_name
        if not any(name.isdigit() for name in by_name):
            classes |= by_number
        found = {t: classes.get(label, set()) for t, label in zip(written, wanted, strict=True)}
        for row, text in zip(rows, written, strict=True):
            if len(found[text]) != 1:
                raise InputError(
                    f"{row.place}: the label {text!r} names {'several' if found[text] else 'none'} "
                    f"of the model's classes ({listing(self.class_names, 8)}). "
                    f"{self._advice(found, dataset)}"
                )
        return [min(classes[label]) for label in wanted]


def _macro_f1_scores(answers: Sequence[int], labels: Sequence[int]) -> list[float]:
    return macro_f1_scores([{(one,)} for one in answers], [{(one,)} for one in labels])


def label_map(pairs: Mapping[str, object]) -> str:
    """A dataset.labels override that is ready to be pasted into a shell."""

    def written(text: str) -> str:
        is_plain = re.fullmatch(r"[\w.+-]+( [\w.+-]+)*", text)
        return text if is_plain else json.dumps(text, ensure_ascii=False)

    body = ", ".join(f"{written(old)}: {written(str(new))}" for old, new in pairs.items())
    return shlex.quote(f"dataset.labels={{{body}}}")


def plain(label: str) -> str:
    """Normalises a label for matching.

    Spreadsheets turn 1 into 1.0, and folder names have decomposed accents and underscores.
    """
    text = unicodedata.normalize("NFKC", label).strip().replace("_", " ").casefold()
    return re.sub(r"^0*(\d+)([.,]0+)?(e\+0+)?$", r"\1", text)
