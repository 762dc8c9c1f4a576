"""Finds entities: a tag for each word."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.serving.pipeline import Prediction
from infersweep.serving.spans import spans
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored
from infersweep.tasks.classification import Labelled, plain
from infersweep.tasks.formats import STRUCTURED, read_text
from infersweep.tasks.metrics import macro_f1_scores, moved_probability
from infersweep.tasks.tables import Columns, Row, read_table, selected, text_of
from infersweep.tasks.text import TextTask

_COLUMNS = Columns([["tokens"], ["words"]], ("ner_tags", "tags", "labels", "ner", "label"))
_CHANCE = 0.1  # no model that works scores so low; ids in another order do


class TokenClassification(Labelled, TextTask):
    pipeline = "entities:Tagger"
    main_metric = "f1"
    class_axis = 2

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return {"logits": TensorSpec("float32", ("batch", "length", len(self.class_names)))}

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """F1 counts entities, so what moves is set against the tokens that are in one."""
        moved, inside = 0.0, 0
        is_entity = np.array([name != "O" for name in self.class_names])
        for pair in self.read_outputs(calls):
            mine, theirs = map(self.probabilities, pair)
            moved += moved_probability(mine, theirs).sum()
            inside += is_entity[theirs.argmax(-1)].sum()
        return min(1.0, float(moved / max(1, inside)))

    def agreement(self, scored: Scored) -> Grades:
        """Most sentences may hold no entity, so the entities themselves must agree too."""
        by_kind = macro_f1_scores(*map(_entity_sets, (scored.answers, scored.baseline)))
        return Grades.of(**super().agreement(scored).scores, agreement_f1=by_kind)

    def input_text(self, example: Any) -> str:
        return " ".join(example)

    def answer_text(self, answer: Any, example: Any) -> str:
        return (
            ", ".join(f"{' '.join(example[a : b + 1])} ({kind})" for kind, a, b in answer) or "none"
        )

    def raw_sample(self, shapes: Shapes) -> Any:
        return self.filler(shapes, reserved=2)

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        path = Path(dataset.path or "")
        if path.is_file() and path.suffix.lower() not in (*STRUCTURED, ".csv"):
            rows = selected(_conll(path, dataset.label_column != "none"), dataset)
        else:
            rows = read_table(dataset, _COLUMNS)
        for row in rows:
            lists = [row.inputs[0], row.inputs[0] if row.label is None else row.label]
            if not all(isinstance(x, list) and 0 < len(x) == len(lists[0]) for x in lists):
                raise InputError(
                    f"{row.place}: it needs a list of words, and a tag for each, as CoNLL, JSON "
                    "and Parquet can hold them."
                )
        words = [tuple(text_of(word, row.place) for word in row.inputs[0]) for row in rows]
        if rows[0].label is None:
            return Examples(words)
        return Examples(words, self._entities(rows, dataset))

    def _entities(self, rows: Sequence[Row], dataset: Dataset) -> list[list[tuple[str, int, int]]]:
        renamed = {plain(old): new for old, new in (dataset.labels or {}).items()}
        numbered = {str(number): name for number, name in enumerate(self.class_names)}
        kinds = {plain(kind): kind for kind, *_ in spans(self.class_names)}
        labels = []
        for row in rows:
            written = [self.label_text(tag, row.place).strip() for tag in row.label]
            tags = [renamed.get(plain(tag), tag) for tag in written]
            entities = []
            for kind, first, last in spans([numbered.get(plain(tag), tag) for tag in tags]):
                if (name := plain(renamed.get(plain(kind), kind))) in kinds:
                    entities.append((kinds[name], first, last))
                elif name != "o":
                    raise InputError(
                        f"{row.place}: the model finds {listing(kinds.values())}, and no {kind!r}. "
                        f"Map it to one of them, or to none: 'dataset.labels={{{kind}: O}}'."
                    )
            labels.append(entities)
        return labels

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        sides = _entity_sets([p.answer for p in predictions]), _entity_sets(labels)
        as_one_kind = ([{("", *entity) for entity in own} for own in side] for side in sides)
        grades = Grades.of(f1=macro_f1_scores(*as_one_kind), macro_f1=macro_f1_scores(*sides))
        return replace(grades, chance=_CHANCE)


def _entity_sets(answers: Sequence[Any]) -> list[set[tuple[Any, ...]]]:
    return [set(map(tuple, entities)) for entities in answers]


def _conll(path: Path, with_labels: bool) -> Iterator[Row]:
    """A word a line, with its tag last. An empty line ends a sentence."""
    sentence: list[list[str]] = []
    lines = [*read_text(path).split("\n"), ""]
    for number, line in enumerate(lines, 1):
        fields = re.split(r"[ \t]+", line.strip(" \t"))
        is_comment = fields[0] == "#" and not sentence and "=" in fields[2:3]  # as in `# id = 7`
        if fields[0] not in ("", "-DOCSTART-") and not is_comment:
            if sentence and min(len(fields), 2) != min(len(sentence[0]), 2):
                raise InputError(f"{path}, line {number}: it needs a word, a space and a tag.")
            sentence.append(fields)
        elif sentence:
            tags = [word[-1] for word in sentence] if with_labels and sentence[0][1:] else None
            place = f"{path}, line {number - len(sentence)}"
            yield Row(place, ([word[0] for word in sentence],), tags)
            sentence = []
