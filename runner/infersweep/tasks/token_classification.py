"""Finds entities: a tag for each word."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.serving.spans import Span, spans
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored
from infersweep.tasks.classification import MOST_ADVISED, Labelled, label_map, plain
from infersweep.tasks.data.conll import read_conll
from infersweep.tasks.data.formats import STRUCTURED
from infersweep.tasks.data.tables import Columns, Table, TableRow, read_table, selected, text_of
from infersweep.tasks.metrics import macro_f1_scores, moved_probability
from infersweep.tasks.text import TextTask

_COLUMNS = Columns([["tokens"], ["words"]], ("ner_tags", "tags", "labels", "ner", "label"))
_CHANCE = 0.1  # a working model scores far higher; one with mismatched class ids does not


class TokenClassification(Labelled, TextTask):
    pipeline = "entities:Tagger"
    main_metric = "f1"
    class_axis = 2

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return {"logits": TensorSpec("float32", ("batch", "length", len(self.class_names)))}

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """F1 counts entities, so the error is divided by the number of entity tokens."""
        moved, inside = 0.0, 0
        is_entity = np.array([name != "O" for name in self.class_names])
        for pair in self.read_outputs(calls):
            actual, exact = map(self.probabilities, pair)
            moved += moved_probability(actual, exact).sum()
            inside += is_entity[exact.argmax(-1)].sum()
        return min(1.0, float(moved / max(1, inside)))

    def agreement(self, scored: Scored) -> Grades:
        """Most sentences may hold no entity, so the entities themselves must agree too."""
        by_kind = macro_f1_scores(*map(_entity_sets, (scored.answers, scored.baseline)))
        return Grades.of(**super().agreement(scored).scores, agreement_f1=by_kind)

    def input_text(self, example: Any) -> str:
        return " ".join(example)

    def answer_text(self, answer: Any, example: Any) -> str:
        entities = (f"{' '.join(example[a : b + 1])} ({kind})" for kind, a, b in answer)
        return ", ".join(entities) or "none"

    def raw_sample(self, shapes: Shapes) -> Any:
        return self.filler(shapes, reserved=2)

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        path = Path(dataset.path or "")
        if path.is_file() and path.suffix.lower() not in (*STRUCTURED, ".csv"):
            kinds = [*(kind for kind, *_ in spans(self.class_names)), *(dataset.labels or ())]
            table = Table(selected(read_conll(path, dataset.label_column, kinds), dataset))
        else:
            table = read_table(dataset, _COLUMNS)
        rows = table.rows
        for row in rows:
            lists = [row.inputs[0], row.inputs[0] if row.label is None else row.label]
            if not all(isinstance(x, list) and 0 < len(x) == len(lists[0]) for x in lists):
                raise InputError(
                    f"{row.place}: it needs a list of words, and a tag for each, as CoNLL, JSON "
                    "and Parquet can hold them."
                )
        words = [tuple(text_of(word, row.place) for word in row.inputs[0]) for row in rows]
        labels = None if rows[0].label is None else self._entities(rows, dataset)
        return Examples(words, labels, notes=table.notes)

    def _entities(self, rows: Sequence[TableRow], dataset: Dataset) -> list[list[Span]]:
        renamed = {plain(old): new for old, new in (dataset.labels or {}).items()}
        numbered = {str(number): name for number, name in enumerate(self.class_names)}
        kinds = {plain(kind): kind for kind, *_ in spans(self.class_names)}
        labels, unknown = [], dict[str, str]()
        for row in rows:
            written = [self.label_text(tag, row.place).strip() for tag in row.label]
            tags = [renamed.get(plain(tag), tag) for tag in written]
            entities = []
            for kind, first, last in spans([numbered.get(plain(tag), tag) for tag in tags]):
                if (name := plain(renamed.get(plain(kind), kind))) in kinds:
                    entities.append((kinds[name], first, last))
                elif name != "o":
                    unknown.setdefault(kind, row.place)
            labels.append(entities)
        for kind, place in unknown.items():
            pairs = {**(dataset.labels or {}), **dict.fromkeys(list(unknown)[:MOST_ADVISED], "O")}
            raise InputError(
                f"{place}: the model finds {listing(kinds.values())}, and no {kind!r}. Map each "
                f"other kind to one of them, or to none: {label_map(pairs)}."
            )
        return labels

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        sides = _entity_sets([p.answer for p in predictions]), _entity_sets(labels)
        as_one_kind = ([{("", *entity) for entity in row} for row in side] for side in sides)
        grades = Grades.of(f1=macro_f1_scores(*as_one_kind), macro_f1=macro_f1_scores(*sides))
        return replace(grades, chance=_CHANCE)


def _entity_sets(answers: Sequence[Any]) -> list[set[tuple[Any, ...]]]:
    return [set(map(tuple, entities)) for entities in answers]
