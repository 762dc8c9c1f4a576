"""Compares a variant's outputs with the reference ("exact") outputs of the same names.

Each part of an output is compared at its own scale. A part is one index along one axis, such as a
detector's score channel beside its pixel boxes. Integers and strings must be equal. The functions
iterate over the calls more than once and hold one at a time, so calls may be streamed from disk.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.tensors import Arrays, format_shape

OutputPairs = Iterable[tuple[Arrays, Arrays]]
"""For each call of the model: the variant's outputs, and the exact ones."""
Array = NDArray[Any]

_ROUNDING = 5e-5  # of an output's usual size, as a sum that cancels keeps its terms' error
_SMALL_PARTS_LEEWAY = 10  # a small probability's relative error is its logit's absolute error
_NEGLIGIBLE = 1e-6
_MASKED = 1e30  # models write such values for "minus infinity"
_MIN_RELATIVE_STD = 0.01
_MIN_VALUES_FOR_VARIANCE = 8


def mismatch(calls: OutputPairs, tolerance: float | None) -> str:
    """Describes the first difference that rounding cannot explain. Empty if there is none.

    A lossy variant has no `tolerance`. It need only give every output, with NaN and infinity where
    the reference has them.
    """
    scales: dict[str, _Scale] = defaultdict(_Scale)
    for _, exact in calls if tolerance is not None else ():
        for name, array in exact.items():
            if array.dtype.kind == "f":
                scales[name].add(array)
    for actual, exact in calls:
        for name, expected in exact.items():
            if actual.get(name) is None:
                return f"Its output {name} is missing."
            if problem := _problem(actual[name], expected, scales[name], tolerance):
                return f"Its output {name} {problem}."
    return ""


class Distances(NamedTuple):
    max_abs_diff: float
    cosine: float


def distances(calls: OutputPairs) -> Distances:
    """The largest difference and the cosine similarity, over values that are finite in both."""
    largest, products = 0.0, np.zeros(3)
    for actual, exact in calls:
        for name, expected in exact.items():
            if _is_alike(actual.get(name), expected) and expected.dtype.kind in "biuf":
                usable = _is_ordinary(actual[name]) & _is_ordinary(expected)
                a, b = actual[name][usable].astype(float), expected[usable].astype(float)
                largest = max(largest, np.abs(a - b).max(initial=0))
                products += a @ b, a @ a, b @ b
    norms = np.sqrt(products[1] * products[2])
    cosine = products[0] / norms if norms else not largest
    return Distances(float(largest), float(cosine))


def losses(calls: OutputPairs) -> list[float]:
    """One loss per call. Their mean, from 0 to 1, is the loss of the output that agrees least.

    A float part's loss is its mean squared error divided by its variance. A float output's loss is
    the root mean square of its parts' losses, so that one ruined part among hundreds still counts.
    An integer output's loss is its share of changed values or 1 - macro F1, whichever is larger.
    """
    tallies: dict[str, _FloatTally | _ExactTally] = {}
    for _, name, actual, expected in _comparable(calls):
        if name not in tallies:
            tallies[name] = _FloatTally() if expected.dtype.kind == "f" else _ExactTally()
        tallies[name].add(actual, expected)
    count = sum(1 for _ in calls)
    names = {name for _, exact in calls for name in exact}
    by_output = {name: np.ones(count) for name in sorted(names)}  # 1 where not comparable
    for number, name, actual, expected in _comparable(calls):
        by_output[name][number] = tallies[name].share(actual, expected) * count
    worst = max(by_output.values(), key=np.sum, default=np.zeros(count))
    return list(map(float, worst / max(1.0, worst.mean())))


def class_f1s(right: Mapping[Any, int], found: Mapping[Any, int], wanted: Mapping[Any, int]) -> Any:
    """The F1 of each class in `wanted`, from counts of true positives, predictions and labels."""
    return {c: 2 * right.get(c, 0) / (found.get(c, 0) + count) for c, count in wanted.items()}


def _problem(actual: Array, expected: Array, scale: "_Scale", tolerance: float | None) -> str:
    if actual.shape != expected.shape:
        shapes = f"is {format_shape(actual.shape)}, and the source's {format_shape(expected.shape)}"
        # Rounding may change how many boxes a detector keeps. Agreement counts that as a loss.
        return "" if tolerance is None and actual.ndim == expected.ndim else shapes
    if expected.dtype.kind != "f":
        wrong = np.asarray(actual != expected) & (tolerance is not None)
        return f"differs from the source's: {_example(actual, expected, wrong)}" * bool(wrong.any())
    finite = np.isfinite(expected)
    if (wrong := ~_same_specials(actual, expected)).any():
        return f"differs in NaN or infinity: {_example(actual, expected, wrong)}"
    if tolerance is None:
        return ""
    exact, values = (np.where(finite, array, 0).astype(float) for array in (expected, actual))
    error, allowed = np.abs(values - exact), scale.allowed(exact, tolerance)
    if not (error > allowed).any():
        return ""
    worst = np.asarray(error / allowed)
    place = worst == worst.max()
    limit = np.broadcast_to(allowed, place.shape)[place][0]
    return f"is off the source's: {_example(actual, expected, place)}, where {limit:.2g} is allowed"


def _example(actual: Array, expected: Array, wrong: Array) -> str:
    """Shows the first wrong value. Strings are hidden, since reasons go to reports and MLflow."""
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    place = f" at {list(map(int, index))}" * bool(index)
    if expected.dtype.kind in "OUS":
        return f"another text{place}"
    style = ".6g" if expected.dtype.kind == "f" else ""
    return f"{actual[index]:{style}} for {expected[index]:{style}}{place}"


class _ByPart:
    """Statistics of each part, for the axes that have one size in every call."""

    def __init__(self, combine: np.ufunc) -> None:
        self.combine, self.shape = combine, tuple[int, ...]()
        self.by_axis: dict[int | None, Array] = {}
        """The key None treats the whole output as one part."""

    def add(self, *statistics: Array) -> None:
        shape = statistics[0].shape
        if not self.by_axis:
            self.shape = shape
        same_rank = len(shape) == len(self.shape)
        for axis in list(self.by_axis) or [None, *range(len(shape))]:
            if axis is not None and not (same_rank and shape[axis] == self.shape[axis]):
                del self.by_axis[axis]
                continue
            current = np.stack([self.along(values, axis) for values in statistics])
            self.by_axis[axis] = self.combine(self.by_axis.get(axis, 0), current)

    def along(self, values: Array, axis: int | None) -> Array:
        """One number for each part, shaped so that it broadcasts over `values`."""
        others = tuple(other for other in range(values.ndim) if other != axis)
        reduced = self.combine.reduce(values, others, keepdims=axis is not None, initial=0)
        return np.asarray(reduced)


class _Scale:
    """How large each part of an output is."""

    def __init__(self) -> None:
        self.largest, self.usual = _ByPart(np.maximum), list[float]()

    def add(self, exact: Array) -> None:
        sizes = _sizes(exact)
        self.largest.add(sizes)
        self.usual.append(_usual_size(sizes))

    def allowed(self, exact: Array, tolerance: float) -> Array:
        sizes = _sizes(exact)
        scale = sizes.max(initial=0)
        for (largest,) in self.largest.by_axis.values():
            scale = np.minimum(scale, _SMALL_PARTS_LEEWAY * largest)
        rounding = _ROUNDING * max(median(self.usual), _usual_size(sizes))
        return np.asarray(tolerance * np.maximum(scale, np.abs(exact)) + rounding + _NEGLIGIBLE)


def _sizes(exact: Array) -> Array:
    return np.abs(np.where(_is_ordinary(exact), exact, 0), dtype=float)


def _usual_size(sizes: Array) -> float:
    """The largest magnitude, capped so that a few outliers do not set the scale."""
    present = sizes[sizes > 0]
    return float(min(present.max(), 1000 * np.quantile(present, 0.25))) if present.size else 0


class _FloatTally:
    def __init__(self) -> None:
        self.sums = _ByPart(np.add)
        self._weights: tuple[int | None, Array] | None = None

    def add(self, actual: Array, exact: Array) -> None:
        ordinary = _is_ordinary(exact)
        values = np.where(ordinary, exact, 0).astype(float)
        self.sums.add(ordinary.astype(float), values, values**2, _squared_error(actual, exact))

    def share(self, actual: Array, exact: Array) -> float:
        """This call's contribution to the output's loss."""
        axis, weights = self._weights = self._weights or self._worst_axis()
        return float(np.sum(self.sums.along(_squared_error(actual, exact), axis) * weights))

    def _worst_axis(self) -> tuple[int | None, Array]:
        """The axis with the highest loss, and each part's loss per unit of squared error."""
        choices = []
        for axis, (count, total, squares, errors) in self.sums.by_axis.items():
            if not count.size:
                continue
            power, mean = squares / np.maximum(count, 1), total / np.maximum(count, 1)
            # With few values a part may be near zero by chance, so the median part sets a floor.
            by_size = np.maximum(power, min(1, np.median(power)) / np.maximum(count, 1))
            variance = np.where(count < _MIN_VALUES_FOR_VARIANCE, by_size, power - mean**2)
            # A nearly constant part, such as a dead feature, gets a minimum variance.
            least = _MIN_RELATIVE_STD**2 * min(1, variance.max())
            variance = np.maximum(variance, least + _ROUNDING**2 * power + _NEGLIGIBLE**2)
            lost = np.minimum(errors / np.maximum(count, 1) / variance, 1)
            loss = np.sqrt(np.mean(lost**2))
            weights = lost**2 / np.where(errors > 0, errors, 1) / (loss * lost.size or 1)
            choices.append((loss, axis, weights))
        return max(choices, key=lambda choice: choice[0])[1:]


def _squared_error(actual: Array, exact: Array) -> Array:
    ordinary = _is_ordinary(exact)
    a, b = (np.where(ordinary, array, 0).astype(float) for array in (actual, exact))
    return np.asarray((a - b) ** 2)


class _ExactTally:
    def __init__(self) -> None:
        self.right, self.found, self.wanted = Counter[Any](), Counter[Any](), Counter[Any]()
        self._weight: float | None = None

    def add(self, actual: Array, exact: Array) -> None:
        counted = (self.right, exact[actual == exact]), (self.found, actual), (self.wanted, exact)
        for counter, array in counted:
            values, counts = np.unique(array, return_counts=True)
            counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def share(self, actual: Array, exact: Array) -> float:
        if not (changed := np.count_nonzero(actual != exact)):
            return 0
        if self._weight is None:
            all_changed = self.wanted.total() - self.right.total()
            f1 = fmean(class_f1s(self.right, self.found, self.wanted).values())
            self._weight = max(all_changed / self.wanted.total(), 1 - f1) / all_changed
        return float(changed * self._weight)


def _comparable(calls: OutputPairs) -> Iterator[tuple[int, str, Array, Array]]:
    for number, (actual, exact) in enumerate(calls):
        for name, expected in exact.items():
            if _is_alike(actual.get(name), expected) and (
                expected.dtype.kind != "f" or _same_specials(actual[name], expected).all()
            ):
                yield number, name, actual[name], expected


def _is_alike(actual: Array | None, exact: Array) -> bool:
    return actual is not None and actual.shape == exact.shape


def _is_ordinary(array: Array) -> Array:
    """Where the values are finite, and are not stand-ins for infinity."""
    return np.asarray(np.abs(array, dtype=float) < _MASKED)


def _same_specials(actual: Array, exact: Array) -> Array:
    """Where both are finite, both NaN, or the same infinity."""
    both_finite = np.isfinite(actual) & np.isfinite(exact)
    return np.asarray(both_finite | (actual == exact) | (np.isnan(actual) & np.isnan(exact)))
