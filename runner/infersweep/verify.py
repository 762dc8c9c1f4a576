"""Checks an artifact's outputs against the source's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.errors import InputError, JobError, MismatchError
from infersweep.executor import Executor, probe_step
from infersweep.refusals import plan_build
from infersweep.serving.tensors import Arrays, Shapes

ABSOLUTE_TOLERANCE = 1e-5

Pair = tuple[str, NDArray[Any], NDArray[Any]]


def run_source(executor: Executor, shapes: Shapes) -> Path:
    """The folder of the source's outputs. If the source cannot run, nothing can be checked."""
    job = executor.job
    name = job.manifest.reference[job.request.source.kind]
    try:
        plain = job.manifest.plain(name).replace(profile=False, device="cpu")
        request = replace(job.request, manifest=plain)
        # A checkpoint is being exported meanwhile, and its spinning threads would slow both.
        is_exported = job.request.source.kind == "checkpoint"
        probe = replace(probe_step(request, plan_build(request), shapes), alone=is_exported)
        return executor.build(probe, "running source").folder
    except (JobError, OSError) as error:
        cause = f"{job.cohort.model} does not run on {name} at input_shape {job.cohort.input_shape}"
        raise InputError(f"{cause}: {error}") from None


def paired_outputs(source: Path, ours: Path) -> list[Pair]:
    pairs = []
    for file in sorted(source.glob("*.npz")):
        expected, actual = _load(file), _load(ours / file.name)
        # An export may leave out a checkpoint's lesser outputs, but not the first.
        for name in dict.fromkeys([next(iter(expected)), *(n for n in expected if n in actual)]):
            if name not in actual or actual[name].shape != expected[name].shape:
                raise MismatchError(f"Its output {name} is missing, or not of the source's shape.")
            pairs.append((name, expected[name].astype(float), actual[name].astype(float)))
    return pairs


def distances(pairs: list[Pair]) -> dict[str, float]:
    expected = np.concatenate([theirs.ravel() for _, theirs, _ in pairs])
    actual = np.concatenate([ours.ravel() for _, _, ours in pairs])
    finite = np.isfinite(expected) & np.isfinite(actual)
    expected, actual = expected[finite], actual[finite]
    norms = np.linalg.norm(expected) * np.linalg.norm(actual)
    return {
        "output_max_abs_diff": float(np.abs(expected - actual).max(initial=0)),
        "output_cosine": float(expected @ actual / norms if norms else (expected == actual).all()),
    }


def check(pairs: list[Pair], lossy: bool, tolerance: float) -> None:
    for name, expected, actual in pairs:
        finite = np.isfinite(expected)
        if (np.isfinite(actual) != finite).any() or np.isnan(actual).any():
            too = " So does the source's: give real inputs, as in dataset.path=FILE.npz."
            raise MismatchError(
                f"Its output {name} holds NaN or infinity.{too if np.isnan(expected).any() else ''}"
            )
        error = np.abs(expected[finite] - actual[finite]).max(initial=0)
        allowed = tolerance * np.abs(expected[finite]).max(initial=0) + ABSOLUTE_TOLERANCE
        if error > allowed and not lossy:
            raise MismatchError(
                f"Its output {name} is off the source's by {error:.2g}; {allowed:.2g} is allowed."
            )


def _load(file: Path) -> Arrays:
    with np.load(file) as saved:
        return {str(name): saved[f"arr_{index}"] for index, name in enumerate(saved["names"])}
