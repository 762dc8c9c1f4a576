"""Loads an export as an MLflow model. MLflow imports a copy of this file outside the package."""

import re
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

import numpy as np

_SECOND_TEXT = re.compile(r"context|passage|document|hypothesis|pair|2$|_b$", re.IGNORECASE)


class _Model:
    def __init__(self, predictor: Any) -> None:
        self.predictor, self.names = predictor, list(predictor.session.inputs)

    def predict(self, given: Any, params: Any = None) -> Any:
        """Texts, pairs or images give an answer each. Named arrays give named arrays."""
        if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
            given = {self.names[0]: given}
        if isinstance(given, Mapping) and given.keys() & self.names:
            return self.predictor(given)
        if hasattr(given, "to_dict") and given.ndim == 2:  # a DataFrame
            rows = given.to_dict("records")
        elif isinstance(given, Mapping):
            columns = (np.atleast_1d(np.array(column, object)) for column in given.values())
            rows = [dict(zip(given, row, strict=True)) for row in zip(*columns, strict=True)]
        elif np.iterable(given) and not isinstance(given, str | bytes):
            rows = list(given)
        else:
            rows = [given]
        return [self.predictor.answer(*_example(row), role=self._role(row)) for row in rows]

    def _role(self, row: Any) -> str:
        """To an embedder, a lone column named `query` or `document` says which prompt to use."""
        name = next(iter(row)) if isinstance(row, Mapping) and len(row) == 1 else ""
        return name if name in self.predictor.roles else ""


def _example(row: Any) -> list[Any]:
    if isinstance(row, Mapping):
        row = [row[key] for key in sorted(row, key=lambda key: bool(_SECOND_TEXT.search(str(key))))]
    parts = list(row) if isinstance(row, list | tuple | np.ndarray) else [row]
    if len(parts) not in (1, 2):
        raise ValueError("Give one column of texts or images, or two: a text and its context.")
    if any(part is None or isinstance(part, float) for part in parts):
        raise ValueError(f"A row has no text or image in one of its columns: {parts!r:.80}")
    return parts


def _load_pyfunc(export: str) -> _Model:
    # Each export has its own `serving`, and one process may load several.
    package = ModuleType(f"infersweep_export_{uuid4().hex}")
    package.__path__, sys.modules[package.__name__] = [str(Path(export, "serving"))], package
    return _Model(import_module(f"{package.__name__}.predictor").load_export(Path(export)))
