"""Metrics that several tasks share."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.tasks.comparator import class_f1s, losses

_MIN_EXAMPLES_TO_CENTRE = 8

Found = Sequence[set[tuple[Hashable, ...]]]
"""For each example, a set of predicted or true items. An item's first element is its class."""


def macro_f1_scores(found: Found, wanted: Found) -> list[float]:
    """One score per example. Their mean is the macro F1 over the classes in `wanted`.

    F1 is a ratio of sums. Linearising it gives a mean over examples, for which a paired confidence
    interval can be computed.
    """
    right = [predicted & gold for predicted, gold in zip(found, wanted, strict=True)]
    _, found_counts, wanted_counts = counts = [
        Counter(item[0] for item in chain(*side)) for side in (right, found, wanted)
    ]
    if not (f1s := class_f1s(*counts)):
        return [float(not predicted) for predicted in found]
    step = {c: len(found) / len(f1s) / (found_counts[c] + wanted_counts[c]) for c in f1s}
    mean = fmean(f1s.values())
    return [
        mean
        + sum(2 * step[kind] for kind, *_ in hits)
        - sum(f1s[kind] * step[kind] for kind, *_ in chain(predicted, gold) if kind in f1s)
        for hits, predicted, gold in zip(right, found, wanted, strict=True)
    ]


def number_agreements(actual: Sequence[Any], exact: Sequence[Any]) -> list[float]:
    """Each example's agreement, from 0 to 1, for answers that are a score or a list of scores."""
    sides = ([{"scores": np.asarray(one, float)} for one in side] for side in (actual, exact))
    return [1 - loss for loss in losses(list(zip(*sides, strict=True)))]


def moved_probability(actual: NDArray[Any], exact: NDArray[Any]) -> NDArray[Any]:
    """The expected loss of accuracy when class probabilities (the last axis) change this much.

    A larger change makes an answer likelier to flip, and also flips answers that the model was
    surer of. For a calibrated model the two effects multiply to twice the squared Hellinger
    distance. Unlike a count of flipped answers, this estimate uses every example.
    """
    return np.asarray(np.nan_to_num(np.square(np.sqrt(actual) - np.sqrt(exact)).sum(-1), nan=1))


def cosine_agreements(actual: Sequence[Any], exact: Sequence[Any]) -> list[float]:
    """Centres on the reference mean, since many models give all inputs a similar direction."""
    a, b = np.array(actual, float), np.array(exact, float)
    if len(np.unique(b, axis=0)) >= _MIN_EXAMPLES_TO_CENTRE:
        a, b = a - b.mean(0), b - b.mean(0)
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = np.nan_to_num((a * b).sum(1) / np.where(norms, norms, 1))
    return list(map(float, np.where((a == b).all(1), 1, cosines.clip(0, 1))))
