"""Picks the next trial. It ignores the budget, so a short search is a prefix of a long one."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.manifest import Tuning
from infersweep_tvm.kernels.base import Schedule, distance
from infersweep_tvm.tuning.records import Trial

_TRIALS_FOR_A_FIT = 16
_EXPLORATION = 0.1
_WORST_COST = 2.0  # costs are capped: how bad a schedule is says nothing about good ones


@dataclass
class Space:
    """One kernel's schedules, and what is known of them."""

    default: Schedule
    schedules: Sequence[Schedule]
    seconds: float
    """The kernel's time in one call of the untuned model."""
    sizes: Sequence[int]
    """The kernel's sizes, which let the cost model generalise to similar kernels."""
    costs: dict[int, float] = field(default_factory=dict)
    """Each tried schedule's cost, by its index in `schedules`, in the order tried."""

    @property
    def best(self) -> float:
        return min([1.0, *self.costs.values()])

    @property
    def trials_since_best(self) -> int:
        costs = [1.0, *self.costs.values()]
        return len(costs) - 1 - costs.index(self.best)


class Search:
    def __init__(self, spaces: Mapping[str, Space], settings: Tuning) -> None:
        self.spaces, self.settings = spaces, settings
        knobs = sorted({knob for s in spaces.values() for one in s.schedules for knob in one})
        self._features = {name: _features(space, knobs) for name, space in spaces.items()}
        self._model: Any = None
        self._fitted_on = 0

    @property
    def seconds_saved(self) -> float:
        return sum(space.seconds * (1 - space.best) for space in self.spaces.values())

    def learn(self, trial: Trial) -> None:
        space = self.spaces[trial.kernel]
        space.costs[space.schedules.index(trial.schedule)] = trial.cost

    def propose(self) -> tuple[str, Schedule] | None:
        """Each kernel gets trials in proportion to its time. None when nothing is left to try."""
        patience = self.settings.early_stopping or math.inf
        priorities = {
            name: space.seconds * space.best / (len(space.costs) + 1)
            for name, space in self.spaces.items()
            if len(space.costs) < len(space.schedules) and space.trials_since_best < patience
        }
        if not priorities:
            return None
        name = max(priorities, key=priorities.__getitem__)
        space = self.spaces[name]
        untried = [index for index in range(len(space.schedules)) if index not in space.costs]
        return name, space.schedules[self._pick(name, untried)]

    def _pick(self, name: str, untried: list[int]) -> int:
        trials = sum(len(space.costs) for space in self.spaces.values())
        rng = random.Random(f"{self.settings.seed} {trials}")
        if self.settings.tuner == "grid":
            return untried[0]
        if self.settings.tuner == "random" or rng.random() < _EXPLORATION:
            return rng.choice(untried)
        rng.shuffle(untried)  # trees give many schedules the same cost
        space = self.spaces[name]
        if trials < _TRIALS_FOR_A_FIT or rng.random() < 3 * _EXPLORATION:
            tried = (index for index, cost in space.costs.items() if cost == space.best)
            best = next((space.schedules[index] for index in tried), space.default)
            return min(untried, key=lambda index: distance(space.schedules[index], best))
        if trials >= self._fitted_on + _TRIALS_FOR_A_FIT:
            self._model, self._fitted_on = self._fit(), trials
        return untried[int(self._model.inplace_predict(self._features[name][untried]).argmin())]

    def _fit(self) -> Any:
        import xgboost

        rows = [self._features[name][list(space.costs)] for name, space in self.spaces.items()]
        costs = [cost for space in self.spaces.values() for cost in space.costs.values()]
        labels = np.log(np.minimum(costs, _WORST_COST))
        # One thread: a pool of them would not survive the forks, and would disturb the timing.
        options = {"nthread": 1, "max_depth": 6, "eta": 0.2, "seed": self.settings.seed}
        return xgboost.train(options, xgboost.DMatrix(np.vstack(rows), labels, nthread=1), 40)


def _features(space: Space, knobs: Sequence[str]) -> NDArray[Any]:
    """Each knob, its log ratio to the default, the register tile's size and the kernel's sizes."""
    values, default = (
        np.array([[one.get(knob, 0) for knob in knobs] for one in schedules], float)
        for schedules in (space.schedules, [space.default])
    )
    tile = [[one.get("height", 0) * one.get("vectors", 0)] for one in space.schedules]
    sizes = np.tile(space.sizes, (len(values), 1))
    return np.hstack([values, np.log((values + 1) / (default + 1)), tile, sizes])
