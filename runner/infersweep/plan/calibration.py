"""Turns calibration examples into the model's inputs, once, for every backend."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from infersweep.backend import Request
from infersweep.errors import InputError
from infersweep.serving.pipeline import Pipeline, Setup
from infersweep.serving.tensors import Arrays, TensorSpec, feed_for, read_arrays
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
    arguments = {
        "pipeline": task.imported_pipeline,
        "task": task,
        "setup": task.setup(request.shapes, gears=(), batch=1),
        "examples": kept,
        "left_out": len(examples.inputs) - len(kept.inputs),
    }
    return Step("infersweep.plan.calibration:encode", arguments, "data", ("numpy", *task.libraries))


def encode(
    out: Path,
    *,
    pipeline: type[Pipeline],
    task: Task,
    setup: Setup,
    examples: Examples,
    left_out: int,
) -> Facts:
    for number, (_, arrays) in enumerate(task.open(pipeline, setup).batches(examples.inputs)):
        np.savez(out / f"{number:07}.npz", allow_pickle=False, **arrays)
    note = f"{left_out} calibration examples are also scored, so calibration left them out."
    return Facts(
        metrics={"calibration_examples": len(examples.inputs), "calibration_left_out": left_out},
        notes=(note,) if left_out else (),
    )


def feeds(folder: Path, inputs: Mapping[str, TensorSpec]) -> Iterator[Arrays]:
    """Reads that step's artifact, one call at a time."""
    return (feed_for(inputs, read_arrays(file)) for file in sorted(folder.glob("*.npz")))
