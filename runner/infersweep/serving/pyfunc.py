"""Opens an export as an MLflow model. MLflow imports a copy of this file, on its own."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import uuid4

import numpy as np


class _Model:
    def __init__(self, predictor: Any) -> None:
        self.predictor, self.names = predictor, list(predictor.session.inputs)

    def predict(self, given: Any, params: Any = None) -> Any:
        """Texts, pairs or images give an answer each. Named arrays give named arrays."""
        if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
            given = {self.names[0]: given}
        if isinstance(given, Mapping) and given.keys() & self.names:
            return self.predictor(given)
        if isinstance(given, Mapping):
            rows = list(zip(*(np.atleast_1d(column) for column in given.values()), strict=True))
        elif hasattr(given, "itertuples"):  # a DataFrame
            rows = list(given.itertuples(index=False))
        else:
            rows = list(given) if isinstance(given, list | tuple | np.ndarray) else [given]
        examples = [row if isinstance(row, list | tuple | np.ndarray) else [row] for row in rows]
        if any(len(example) not in (1, 2) for example in examples):
            raise ValueError("Give one column of texts or images, or two: a text and its context.")
        return [self.predictor.answer(*example) for example in examples]


def _load_pyfunc(export: str) -> _Model:
    # Each export has its own `serving`, and one process may load several.
    package = ModuleType(f"infersweep_export_{uuid4().hex}")
    package.__path__, sys.modules[package.__name__] = [str(Path(export, "serving"))], package
    predictor = import_module(f"{package.__name__}.predictor").Predictor
    return _Model(predictor(f"{package.__name__}.session:Session", Path(export), Path(export)))
