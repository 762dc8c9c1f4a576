"""Sentence embeddings, graded on pairs of texts that have a similarity score."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored
from infersweep.tasks.data.tables import read_table
from infersweep.tasks.metrics import number_agreements
from infersweep.tasks.ranks import SCORED_COLUMNS, scored_examples, spearman_grades
from infersweep.tasks.sentence_config import modules_of
from infersweep.tasks.text import TextTask

_MIN_EXAMPLES_TO_CENTRE = 8


class Embeddings(TextTask):
    pipeline = "embeddings:Embedder"
    main_metric = "spearman"
    output_names = (("sentence_emb", "text_embeds|^embedding", "last_hidden|token_emb"),)

    def __init__(self, source: Source, model: Model) -> None:
        super().__init__(source, model)
        self.modules = modules_of(source)
        if self.modules.problem and not self._graph_pools():
            self.only_arrays = self.modules.problem

    def _graph_pools(self) -> bool:
        if not self.source.header:
            return False
        dims = self.source.header.outputs[self.outputs[0]].dims
        return len(dims) == 2 if dims else "sentence_emb" in self.outputs[0]

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        width = self.source.config.get("hidden_size", "width")
        return {"last_hidden_state": TensorSpec("float32", ("batch", "length", width))}

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "pools": list(self.modules.pools),
            "include_prompt": self.modules.include_prompt,
            "normalise": self.modules.normalise,
            "truncate_dim": self.sentence.truncate_dim,
        }

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        table = read_table(dataset, SCORED_COLUMNS)
        if len(table.rows[0].texts) == 1:
            return Examples([row.texts for row in table.rows], notes=table.notes)
        return scored_examples(table, dataset)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[float]) -> Grades:
        return spearman_grades(predictions, labels)

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """Compares mean-pooled outputs, since pooling cancels much of the tokens' error."""
        pairs = self.read_outputs(calls)
        pooled = ([one[0].reshape(-1, one[0].shape[-1]).mean(0) for one in pair] for pair in pairs)
        return 1 - fmean(_cosines(*zip(*pooled, strict=True)))

    def agreement(self, scored: Scored) -> Grades:
        are_pairs = isinstance(scored.baseline[0], float)
        measure = number_agreements if are_pairs else _cosines
        return Grades.of(agreement=measure(scored.answers, scored.baseline))


def _cosines(actual: Sequence[Any], exact: Sequence[Any]) -> list[float]:
    """Centres on the reference mean, since many models give all texts a similar direction."""
    a, b = np.array(actual, float), np.array(exact, float)
    if len(np.unique(b, axis=0)) >= _MIN_EXAMPLES_TO_CENTRE:
        a, b = a - b.mean(0), b - b.mean(0)
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = np.nan_to_num((a * b).sum(1) / np.where(norms, norms, 1))
    return list(map(float, np.where((a == b).all(1), 1, cosines.clip(0, 1))))
