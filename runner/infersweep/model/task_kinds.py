"""The tasks that infersweep knows. To add one, add a row here and a file in tasks/."""

from typing import Any, NamedTuple

from infersweep.errors import InputError, suggest

TENSORS = "tensors"
"""The task of a model that is run on plain arrays, with no pre- or post-processing."""


class TaskKind(NamedTuple):
    implementation: str
    """`module:Class` in infersweep.tasks."""
    head: str = ""
    """The suffix of the task's Transformers classes, as in BertForQuestionAnswering."""
    aliases: tuple[str, ...] = ()
    for_images: bool = False


TASK_KINDS = {
    "text-classification": TaskKind(
        "text_classification:TextClassification", "ForSequenceClassification"
    ),
    "token-classification": TaskKind(
        "token_classification:TokenClassification", "ForTokenClassification", ("ner",)
    ),
    "question-answering": TaskKind("question_answering:QuestionAnswering", "ForQuestionAnswering"),
    "feature-extraction": TaskKind("embeddings:Embeddings", aliases=("sentence-similarity",)),
    "image-classification": TaskKind(
        "image_classification:ImageClassification", "ForImageClassification", for_images=True
    ),
    "image-feature-extraction": TaskKind("image_embeddings:ImageEmbeddings", for_images=True),
    "object-detection": TaskKind("detection:Detection", "ForObjectDetection", for_images=True),
    TENSORS: TaskKind("tensors:PlainTensors"),
}
TASKS = [name for name in TASK_KINDS if name != TENSORS]
_OTHER_NAMES = {alias: name for name, kind in TASK_KINDS.items() for alias in kind.aliases}


def named_task(name: str | None) -> str:
    """The task that model.task names. Empty if it is not set."""
    task = (name or "").replace("_", "-")
    if task and (task := _OTHER_NAMES.get(task, task)) not in TASK_KINDS:
        raise InputError(f"There is no task named {task}. {suggest(task, TASKS)}")
    return task


def inferred_task(config: dict[str, Any]) -> str | None:
    architecture = architecture_of(config).removesuffix("WithProjection")
    if architecture.endswith("Model") and "Head" not in architecture:
        if "vocab_size" in config:
            return "feature-extraction"
        if takes_images(config) and not config.get("is_encoder_decoder"):
            return "image-feature-extraction"
    heads = ((task, kind.head) for task, kind in TASK_KINDS.items() if kind.head)
    return next((task for task, head in heads if architecture.endswith(head)), None)


def architecture_of(config: dict[str, Any]) -> str:
    return str((config.get("architectures") or ["of no stated architecture"])[0])


def takes_images(config: dict[str, Any]) -> bool:
    keys = {"image_size", "num_channels", "vision_config"}
    return "vocab_size" not in config and bool(keys & config.keys())
