"""A task says what a model takes, reads examples for it, and grades its predictions."""

from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.tasks.base import Task
from infersweep.tasks.embeddings import Embeddings
from infersweep.tasks.image_classification import ImageClassification
from infersweep.tasks.question_answering import QuestionAnswering
from infersweep.tasks.tensors import Tensors
from infersweep.tasks.text_classification import TextClassification, TextScoring
from infersweep.tasks.token_classification import TokenClassification
from infersweep.tasks.training import TextTraining

_TASKS: dict[str, type[Task]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "question-answering": QuestionAnswering,
    "image-classification": ImageClassification,
    "feature-extraction": Embeddings,
}


def task_for(
    source: Source, model: Model, dataset: Dataset | None = None, trains: bool = False
) -> Task:
    if trains:
        return TextTraining(source, model, dataset or Dataset())
    if source.task in _TASKS:
        task = _TASKS[source.task](source, model)
        gives_a_score = isinstance(task, TextClassification) and task.own_class_count() == 1
        return TextScoring(source, model) if gives_a_score else task
    return Tensors(source, model, dataset)
