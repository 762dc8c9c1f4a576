"""Sentence embeddings, graded on pairs of texts that have a similarity score."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored, Task
from infersweep.tasks.correlation import SCORED_COLUMNS, scored_examples, spearman_grades
from infersweep.tasks.data.collections import Collection, is_collection
from infersweep.tasks.data.tables import read_table
from infersweep.tasks.metrics import cosine_agreements, number_agreements
from infersweep.tasks.ranking import Layout, Ranking, top
from infersweep.tasks.sentence_config import config_folder, modules_of
from infersweep.tasks.text import TextTask

_CHUNK = 1024


class Embeddings(TextTask):
    pipeline = "embeddings:Embedder"
    main_metric = "spearman"
    output_names = (("sentence_emb", "text_embeds|^embedding", "last_hidden|token_emb"),)

    def __init__(self, source: Source, model: Model) -> None:
        super().__init__(source, model)
        self.modules = modules_of(source)
        if self.modules.problem and not self._graph_pools():
            self.only_arrays = self.modules.problem
        self.dense = () if self._graph_pools() else self.modules.dense
        if self.dense and config_folder(source) != source.described_in:
            self.only_arrays = (
                f"The dense layers in {config_folder(source)} need the tokenizer beside them. Save "
                "it there with save_pretrained(), and leave out model.tokenizer."
            )

    @classmethod
    def create(cls, source: Source, model: Model, dataset: Dataset | None) -> Task:
        return (Retrieval if is_collection(dataset) else cls)(source, model)

    def pipeline_files(self) -> dict[str, Path]:
        folder = config_folder(self.source) or Path()
        return super().pipeline_files() | {one["file"]: folder / one["file"] for one in self.dense}

    def _graph_pools(self) -> bool:
        if not self.source.header:
            return False
        dims = self.source.header.outputs[self.outputs[0]].dims
        return len(dims) == 2 if dims else "sentence_emb" in self.outputs[0]

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        width = self.source.config.get("hidden_size", "width")
        return {"last_hidden_state": TensorSpec("float32", ("batch", "length", width))}

    def options(self) -> dict[str, Any]:
        given = self.model.prompts.model_dump(exclude_none=True)
        return super().options() | {
            "pools": list(self.modules.pools),
            "include_prompt": self.modules.include_prompt,
            "normalise": self.modules.normalise,
            "truncate_dim": self.sentence.truncate_dim,
            "dense": list(self.dense),
            "prompts": {
                "query": self.sentence.query_prompt,
                "document": self.sentence.document_prompt,
            }
            | given,
            "searches": bool(given),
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
        return 1 - fmean(cosine_agreements(*zip(*pooled, strict=True)))

    def agreement(self, scored: Scored) -> Grades:
        are_pairs = isinstance(scored.baseline[0], float)
        measure = number_agreements if are_pairs else cosine_agreements
        return Grades.of(agreement=measure(scored.answers, scored.baseline))


class Retrieval(Ranking, Embeddings):
    """Searches the whole collection for each query. The queries are embedded first."""

    def options(self) -> dict[str, Any]:
        return super().options() | {"searches": True, "similarity": self.sentence.similarity}

    def examples_of(self, found: Collection) -> tuple[list[Any], list[list[str]]]:
        queries = [(("query", text),) for text in found.queries]
        documents = [(("document", text),) for text in found.documents.values()]
        return [*queries, *documents], [list(found.documents)]

    def rankings(self, answers: Iterator[Any], layout: Layout) -> list[list[str]]:
        """Keeps only each query's best documents, so memory does not grow with the corpus."""
        queries, (ids,) = np.array(list(islice(answers, len(layout.queries)))), layout.candidates
        best, numbers, seen = np.empty((len(queries), 0)), np.empty((len(queries), 0), int), 0
        while chunk := list(islice(answers, _CHUNK)):
            new = np.broadcast_to(seen + np.arange(len(chunk)), (len(queries), len(chunk)))
            scores = np.hstack([best, self._similarities(queries, np.array(chunk))])
            kept, seen = top(scores), seen + len(chunk)
            best = np.take_along_axis(scores, kept, 1)
            numbers = np.take_along_axis(np.hstack([numbers, new]), kept, 1)
        return [[ids[number] for number in row] for row in numbers]

    def _similarities(self, queries: Any, documents: Any) -> Any:
        from scipy.spatial.distance import cdist

        if (name := self.sentence.similarity).startswith("dot"):
            return queries @ documents.T
        return -cdist(queries, documents, name.replace("manhattan", "cityblock"))
