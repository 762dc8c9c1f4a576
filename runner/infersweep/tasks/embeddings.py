"""Embeds sentences. Pairs with a similarity score measure how well."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from infersweep.manifest import Dataset, Model
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, TensorSpec
from infersweep.source import Source
from infersweep.tasks.base import Examples, Grades, Scored
from infersweep.tasks.metrics import number_agreements
from infersweep.tasks.ranks import SCORED_COLUMNS, scored_examples, spearman_grades
from infersweep.tasks.tables import read_table
from infersweep.tasks.text import TextTask

_EXAMPLES_FOR_A_CENTRE = 8


class Embeddings(TextTask):
    pipeline = "embeddings:Embedder"
    main_metric = "spearman"
    output_names = (("sentence_emb", "text_embeds|^embedding", "last_hidden|token_emb"),)

    def __init__(self, source: Source, model: Model) -> None:
        super().__init__(source, model)
        self.pooling, self.normalise = ["mean_tokens"], False  # Sentence Transformers' default
        folder = source.path if source.kind == "checkpoint" else source.described_in
        if not (folder and (folder / "modules.json").exists()):
            return
        try:
            for module in json.loads((folder / "modules.json").read_bytes()):
                kind = module["type"].rpartition(".")[2]
                if kind == "Pooling":
                    modes = json.loads((folder / module["path"] / "config.json").read_bytes())
                    self.pooling = _modes(modes)
                elif kind == "Normalize":
                    self.normalise = True
                elif kind != "Transformer":
                    self.only_arrays = f"Its embedding needs a {kind} module, which is not run."
        except (OSError, ValueError, KeyError) as error:
            self.only_arrays = f"Cannot read how {folder} pools its embedding: {error}."

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        width = self.source.config.get("hidden_size", "width")
        return {"last_hidden_state": TensorSpec("float32", ("batch", "length", width))}

    def options(self) -> dict[str, Any]:
        return super().options() | {"pooling": self.pooling, "normalise": self.normalise}

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        rows = read_table(dataset, SCORED_COLUMNS)
        is_single = len(rows[0].texts) == 1
        return (
            Examples([row.texts for row in rows]) if is_single else scored_examples(rows, dataset)
        )

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[float]) -> Grades:
        return spearman_grades(predictions, labels)

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        """Pooling averages much of the tokens' error away."""
        pooled = (
            [one[0].reshape(-1, one[0].shape[-1]).mean(0) for one in pair]
            for pair in self.read_outputs(calls)
        )
        return 1 - fmean(_cosines(*zip(*pooled, strict=True)))

    def agreement(self, scored: Scored) -> Grades:
        are_pairs = isinstance(scored.baseline[0], float)
        measure = number_agreements if are_pairs else _cosines
        return Grades.of(agreement=measure(scored.answers, scored.baseline))


def _cosines(ours: Sequence[Any], exact: Sequence[Any]) -> list[float]:
    """Around the exact embeddings' mean: many models point all texts nearly the same way."""
    mine, theirs = np.array(ours, float), np.array(exact, float)
    if len(np.unique(theirs, axis=0)) >= _EXAMPLES_FOR_A_CENTRE:
        mine, theirs = mine - theirs.mean(0), theirs - theirs.mean(0)
    norms = np.linalg.norm(mine, axis=1) * np.linalg.norm(theirs, axis=1)
    cosines = np.nan_to_num((mine * theirs).sum(1) / np.where(norms, norms, 1))
    return list(map(float, np.where((mine == theirs).all(1), 1, cosines.clip(0, 1))))


def _modes(config: dict[str, Any]) -> list[str]:
    prefix = "pooling_mode_"
    if modes := [key.removeprefix(prefix) for key, on in config.items() if prefix in key and on]:
        return modes
    mode = config["pooling_mode"]  # newer files name it
    return [{"cls": "cls_token", "lasttoken": "lasttoken"}.get(mode, f"{mode}_tokens")]
