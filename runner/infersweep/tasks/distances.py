"""How far a variant's outputs lie from the exact ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def explained_variance(ours: NDArray[Any], exact: NDArray[Any]) -> float:
    """From 0 to 1. For whole numbers, the share that is equal."""
    if ours.shape != exact.shape:
        return 0
    if not exact.size or np.array_equal(ours, exact, equal_nan=exact.dtype.kind == "f"):
        return 1
    if exact.dtype.kind != "f":
        return float(np.mean(ours == exact))
    spread = exact.var() or np.mean(exact**2) or 1
    return max(0.0, float(np.nan_to_num(1 - np.mean((ours - exact) ** 2) / spread)))


def moved_probability(ours: NDArray[Any], exact: NDArray[Any]) -> NDArray[Any]:
    """The accuracy that is lost, in expectation, when probabilities on the last axis move so.

    An answer flips with a chance that grows with the move, and a flip costs only as much as the
    model preferred the old answer, which grows with it too. For a calibrated model that comes to
    twice the squared Hellinger distance. Unlike a count of flips, it learns from every example.
    """
    return np.asarray(np.nan_to_num(np.square(np.sqrt(ours) - np.sqrt(exact)).sum(-1), nan=1))
