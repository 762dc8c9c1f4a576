"""Image embeddings. They are graded by their agreement with the baseline's."""

from collections.abc import Sequence
from statistics import fmean

from infersweep.manifest import Dataset
from infersweep.serving.images import embedding
from infersweep.serving.tensors import Arrays, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored
from infersweep.tasks.images import ImageTask, examples_of
from infersweep.tasks.metrics import cosine_agreements


class ImageEmbeddings(ImageTask):
    own_pipeline = "images:ImageEmbedder"
    output_names = (("image_embeds|^embedding", "pooler", "last_hidden"),)

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return {"image_embeds": TensorSpec("float32", ("batch", "width"))}

    def read(self, dataset: Dataset) -> Examples:
        table, pictures = self.read_images(dataset.replace(label_column="none"))
        return examples_of(pictures, table.notes)

    def agreement(self, scored: Scored) -> Grades:
        return Grades.of(agreement=cosine_agreements(scored.answers, scored.baseline))

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        sides = zip(*self.read_outputs(calls), strict=True)
        last = self.channels_last
        vectors = ([embedding(row, last) for (batch,) in side for row in batch] for side in sides)
        return 1 - fmean(cosine_agreements(*vectors))
