"""A task says what a model takes, reads examples for it, and grades its predictions."""

from pkgutil import resolve_name

from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.model.task_kinds import TASK_KINDS
from infersweep.tasks.base import Task


def task_for(source: Source, model: Model, dataset: Dataset | None = None) -> Task:
    kind: type[Task] = resolve_name(f"{__name__}.{TASK_KINDS[source.task].implementation}")
    return kind.create(source, model, dataset)
