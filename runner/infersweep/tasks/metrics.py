"""Measures that several tasks share."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.tasks.comparator import class_f1s, losses

Found = Sequence[set[tuple[Hashable, ...]]]
"""For each example, a set of items that start with their class."""


def macro_f1_scores(found: Found, wanted: Found) -> list[float]:
    """One for each example. Their mean is the macro F1 over the classes that are wanted.

    F1 is a ratio of sums. Linearised so, it is a mean, whose paired interval is known.
    """
    right = [mine & gold for mine, gold in zip(found, wanted, strict=True)]
    _, found_counts, wanted_counts = counts = [
        Counter(item[0] for item in chain(*side)) for side in (right, found, wanted)
    ]
    if not (f1s := class_f1s(*counts)):
        return [float(not mine) for mine in found]
    step = {c: len(found) / len(f1s) / (found_counts[c] + wanted_counts[c]) for c in f1s}
    mean = fmean(f1s.values())
    return [
        mean
        + sum(2 * step[kind] for kind, *_ in hits)
        - sum(f1s[kind] * step[kind] for kind, *_ in chain(mine, gold) if kind in f1s)
        for hits, mine, gold in zip(right, found, wanted, strict=True)
    ]


def number_agreements(ours: Sequence[Any], exact: Sequence[Any]) -> list[float]:
    """For answers that are a score or a list of scores."""
    sides = ([{"scores": np.asarray(one, float)} for one in side] for side in (ours, exact))
    return [1 - loss for loss in losses(list(zip(*sides, strict=True)))]


def moved_probability(ours: NDArray[Any], exact: NDArray[Any]) -> NDArray[Any]:
    """The accuracy that is lost, in expectation, when probabilities on the last axis move so.

    An answer flips with a chance that grows with the move, and a flip costs only as much as the
    model preferred the old answer, which grows with it too. For a calibrated model that comes to
    twice the squared Hellinger distance. Unlike a count of flips, it learns from every example.
    """
    return np.asarray(np.nan_to_num(np.square(np.sqrt(ours) - np.sqrt(exact)).sum(-1), nan=1))
