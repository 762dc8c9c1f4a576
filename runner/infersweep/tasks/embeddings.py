"""Embeds sentences. Pairs with a similarity score measure how well."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.serving.pipeline import Outputs, Prediction
from infersweep.serving.tensors import TensorSpec
from infersweep.source import Source
from infersweep.tasks.base import Examples, Grades
from infersweep.tasks.tables import TEXT_COLUMNS, Columns, Row, read_table, text_of
from infersweep.tasks.text import TextTask

_COLUMNS = Columns(
    TEXT_COLUMNS.inputs,
    labels=("score", "similarity", "similarity_score", "label", "relatedness_score"),
    without_header=("sentence1", "sentence2", "score"),  # as the STS benchmark is published
)


class Embeddings(TextTask):
    pipeline = "embeddings:Embedder"
    main_metric = "spearman"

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
        rows = read_table(dataset, _COLUMNS)
        texts = [row.texts for row in rows]
        if rows[0].label is None or len(texts[0]) == 1:
            return Examples(texts)
        scores = [_score(row) for row in rows]
        if len(set(scores)) < 2:
            raise InputError(f"{dataset.path}: all pairs have one score, so they cannot be ranked.")
        return Examples(texts, scores)

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[float]) -> Grades:
        from scipy.stats import rankdata, zscore

        x, y = (
            np.nan_to_num(zscore(rankdata(v))) for v in ([p.answer for p in predictions], labels)
        )
        spearman = float(np.mean(x * y))
        # Linearised, a correlation is a mean, whose paired interval is known.
        return Grades(
            {"spearman": spearman}, (x * y + spearman * (1 - (x * x + y * y) / 2)).tolist()
        )

    def expected_loss(self, ours: Outputs, exact: Outputs) -> float:
        """Pooling averages much of the tokens' error away."""
        mine, theirs = (one[0].reshape(-1, one[0].shape[-1]).mean(0) for one in (ours, exact))
        return 1 - self.agreement(mine, theirs)

    def agreement(self, answer: Any, baseline: Any) -> float:
        if isinstance(baseline, float):  # the similarity of a pair
            closeness = 1 - abs(answer - baseline)
        else:
            closeness = np.dot(answer, baseline) / np.linalg.norm(answer) / np.linalg.norm(baseline)
        return round(max(0.0, float(np.nan_to_num(closeness))), 6)


def _modes(config: dict[str, Any]) -> list[str]:
    prefix = "pooling_mode_"
    if modes := [key.removeprefix(prefix) for key, on in config.items() if prefix in key and on]:
        return modes
    mode = config["pooling_mode"]  # newer files name it
    return [{"cls": "cls_token", "lasttoken": "lasttoken"}.get(mode, f"{mode}_tokens")]


def _score(row: Row) -> float:
    text = text_of(row.label, row.place)
    try:
        if np.isfinite(score := float(text.replace(",", "."))):
            return score
    except ValueError:
        pass
    raise InputError(f"{row.place}: the score {text!r} is no number.")
