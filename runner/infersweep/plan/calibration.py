"""Turns calibration examples into the model's inputs, once, for every backend."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from infersweep.backend import Request
from infersweep.errors import InputError
from infersweep.serving.pipeline import Setup
from infersweep.steps import Facts, Step
from infersweep.tasks.base import Examples, Task


def calibration_step(request: Request, examples: Examples | None, scored: Examples | None) -> Step:
    if not examples:
        raise InputError(
            f"quantization={request.manifest.quantization.name} needs examples to calibrate on. "
            "Give calibration.path: some hundred that are like the data, and are not scored."
        )
    kept, task = examples.without(scored) if scored else examples, request.task
    if not kept.inputs:
        raise InputError(
            "Every calibration example is also scored, which would flatter the result. Give "
            "calibration.path other examples, such as the training set's."
        )
    setup, dropped = task.setup(request.shapes, (), 1), len(examples.inputs) - len(kept.inputs)
    step = Step.of("data", encode, task, setup, kept, dropped)
    return replace(step, libraries=("numpy", *task.libraries), imports=[task.pipeline_import])


def encode(out: Path, task: Task, setup: Setup, examples: Examples, left_out: int) -> Facts:
    for number, (_, arrays) in enumerate(task.open(setup).batches(examples.inputs)):
        np.savez(out / f"{number:07}.npz", allow_pickle=False, **arrays)
    note = f"{left_out} calibration examples are also scored, so calibration left them out."
    metrics = {"calibration_examples": len(examples.inputs), "calibration_left_out": left_out}
    return Facts(metrics={**metrics}, notes=(note,) if left_out else ())
