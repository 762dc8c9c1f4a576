"""Chooses a text model's length from its data, when input_shape is not given."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from infersweep import cache
from infersweep.errors import InputError, JobError
from infersweep.serving.pipeline import Setup
from infersweep.serving.tensors import Shape
from infersweep.steps import Facts, Step
from infersweep.tasks.base import Examples, Task
from infersweep.workers.pool import Workers

_MOST_CUT = 0.005
_MOST_MEASURED = 3000
_SHORT_LENGTHS, _STEP = (32, 48, 64, 96), 64


def fitting_shape(task: Task, examples: Examples, limit: Shape, cache_dir: Path) -> Shape:
    """The shortest round length that cuts almost nothing, up to the model's own limit."""
    every = 1 + len(examples.inputs) // _MOST_MEASURED
    sample = Examples(examples.inputs[::every], contents=examples.keys[::every])
    step = Step.of("data", measure, task, task.setup(dict.fromkeys(task.inputs, limit), ()), sample)
    step = replace(step, libraries=("numpy", *task.libraries), imports=[task.pipeline_import])
    try:
        with cache.in_use(cache_dir), Workers() as workers:
            built = cache.build(step, cache_dir, lambda c: workers.call(c, Path(os.devnull), None))
    except (JobError, ImportError) as error:
        raise InputError(f"Cannot tokenize the data, to choose its length: {error}") from None
    needed = int(built.facts.metrics["length"])
    length = next((n for n in _SHORT_LENGTHS if n >= needed), -(-needed // _STEP) * _STEP)
    return limit[0], min(length, limit[1])


def measure(out: Path, task: Task, setup: Setup, examples: Examples) -> Facts:
    rows = map(task.open(setup).encode, examples.inputs)
    lengths = [max(len(row.arrays["input_ids"]) for row in own) for own in rows]
    return Facts(metrics={"length": np.quantile(lengths, 1 - _MOST_CUT, method="higher")})
