"""Reads each model and data set of a sweep once."""

import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

from infersweep.base.digests import digest
from infersweep.bench.scopes import scope_of
from infersweep.errors import InputError
from infersweep.manifest import UNNAMED, Dataset, Manifest, parse_shapes
from infersweep.model.resolution import resolve_source
from infersweep.plan.lengths import fitting_shape
from infersweep.serving.tensors import Shapes
from infersweep.tasks.base import Examples, Task

T = TypeVar("T")


class Catalog:
    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def task(self, manifest: Manifest) -> Task:
        model, dataset = manifest.model, manifest.dataset
        source = self._once(lambda: resolve_source(model), model)
        scope = scope_of(manifest)
        return self._once(lambda: scope.task(source, model, dataset), model, dataset, scope)

    def requested_shapes(self, manifest: Manifest) -> Shapes:
        """The manifest's input_shape. If it has none, the length that its texts need."""
        task, requested = self.task(manifest), parse_shapes(manifest.input_shape)
        if requested or not (limit := task.longest_shape):
            return requested
        if not (examples := self.scored(manifest, {})):
            return {}
        arguments = task, examples, limit
        return {
            UNNAMED: self._once(lambda: fitting_shape(*arguments, manifest.cache_dir), *arguments)
        }

    def scored(self, manifest: Manifest, shapes: Shapes) -> Examples | None:
        task, is_scored = self.task(manifest), scope_of(manifest).serves
        return self._examples(task, manifest.dataset, shapes) if is_scored else None

    def held_out(self, manifest: Manifest, shapes: Shapes) -> Examples | None:
        """The calibration examples. Their labels are not read."""
        given = manifest.calibration
        columns = given.input_columns or manifest.dataset.input_columns
        keys = {"input_columns": columns, "split": given.split or "train", "label_column": "none"}
        dataset = Dataset.model_validate(given.model_dump() | keys)
        try:
            return self._examples(self.task(manifest), dataset, shapes)
        except InputError as error:
            message = re.sub(r"dataset\.(?=path|input)", "calibration.", str(error))
            raise InputError(message) from None

    def _examples(self, task: Task, dataset: Dataset, shapes: Shapes) -> Examples | None:
        if not dataset.path:
            return None
        examples = self._once(lambda: task.read(dataset), task, dataset)
        return self._once(lambda: task.in_calls(examples, shapes), task, dataset, shapes)

    def _once(self, make: Callable[[], T], *key: object) -> T:
        if (name := digest(key)) not in self._known:
            self._known[name] = make()
        return cast(T, self._known[name])
