"""The tasks that infersweep knows. To add one, add a row here and a file in tasks/."""

from typing import NamedTuple

TENSORS = "tensors"
"""The task of a model that is run on plain arrays, with no pre- or post-processing."""


class TaskKind(NamedTuple):
    implementation: str
    """`module:Class` in infersweep.tasks."""
    head: str = ""
    """The suffix of the task's Transformers classes, as in BertForQuestionAnswering."""
    aliases: tuple[str, ...] = ()


TASK_KINDS = {
    "text-classification": TaskKind(
        "text_classification:TextClassification", "ForSequenceClassification"
    ),
    "token-classification": TaskKind(
        "token_classification:TokenClassification", "ForTokenClassification", ("ner",)
    ),
    "question-answering": TaskKind("question_answering:QuestionAnswering", "ForQuestionAnswering"),
    "image-classification": TaskKind(
        "image_classification:ImageClassification", "ForImageClassification"
    ),
    "feature-extraction": TaskKind("embeddings:Embeddings", aliases=("sentence-similarity",)),
    TENSORS: TaskKind("tensors:PlainTensors"),
}
