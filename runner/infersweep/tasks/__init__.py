"""Tasks turn examples into arrays, arrays into predictions, and predictions into metrics."""

from infersweep.source import Source
from infersweep.tasks.base import Task
from infersweep.tasks.image_classification import ImageClassification
from infersweep.tasks.question_answering import QuestionAnswering
from infersweep.tasks.tensors import Tensors
from infersweep.tasks.text import TextTask
from infersweep.tasks.text_classification import TextClassification

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "question-answering": QuestionAnswering,
    "image-classification": ImageClassification,
    "feature-extraction": TextTask,
    "tensors": Tensors,
}


def task_for(source: Source) -> Task:
    return _TASKS[source.task](source)
