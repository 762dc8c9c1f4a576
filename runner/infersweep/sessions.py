"""What a worker does with a session: probe it, score it, time it."""

import json
import resource
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from math import ceil
from os import sched_setaffinity
from pathlib import Path
from time import perf_counter
from typing import Protocol

import numpy as np

from infersweep.backend import Session
from infersweep.isolation import report_progress
from infersweep.machine import Cpu, pin_threads
from infersweep.manifest import Measure
from infersweep.shapes import Shapes
from infersweep.steps import Facts
from infersweep.tasks.base import Examples, Task
from infersweep.tasks.feeding import by_session_names
from infersweep.timing import time_calls, warm_up

MIN_CALLS = 30


class Loader(Protocol):
    def __call__(self, folder: Path, threads: int, /) -> Session: ...


def probe(
    out: Path,
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    cpu: Cpu,
    task: Task,
    shapes: Shapes,
) -> Facts:
    """Saves the outputs for the task's samples."""
    samples = task.samples(shapes)
    before = _peak_memory_mb()
    session = _open(loader, artifact, cores)
    for number, sample in enumerate(samples):
        outputs = session.run(by_session_names(session, sample))
        np.savez(out / f"{number}.npz", names=list(outputs), *outputs.values())  # noqa: B026
    return Facts(metrics={"peak_memory_mb": _peak_memory_mb() - before})


def score(
    out: Path,
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    cpu: Cpu,
    task: Task,
    shapes: Shapes,
    examples: Examples,
) -> None:
    """Saves a prediction for each example, and its grade if there are labels."""
    session = _open(loader, artifact, cores)
    pin_threads(cores)
    predictions, reported = [], perf_counter()
    for prediction in task.predict(examples, session, shapes):
        predictions.append(prediction)
        if perf_counter() - reported > 0.5:
            report_progress("scoring", len(predictions), len(examples.inputs))
            reported = perf_counter()
    grades = task.grade(predictions, examples.labels) if examples.labels else None
    with (out / "predictions.jsonl").open("w", encoding="utf-8") as file:
        for index, prediction in enumerate(predictions):
            line = asdict(prediction)
            if grades and examples.labels:
                line |= {"label": examples.labels[index], "score": grades.scores[index]}
            print(json.dumps(line), file=file)
    fixed_size = next(iter(session.inputs.values())).fixed(1) is not None
    report = {"metrics": grades.metrics if grades else {}, "fixed_size": fixed_size}
    (out / "grades.json").write_text(json.dumps(report))


@dataclass(frozen=True)
class Round:
    load_seconds: float
    samples: list[float]


def time_round(
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    task: Task,
    shapes: Shapes,
    measure: Measure,
    number: int,
) -> Round:
    sample = task.samples(shapes)[0]
    start = perf_counter()
    session = _open(loader, artifact, cores)
    load_seconds = perf_counter() - start
    call = partial(session.run, by_session_names(session, sample))
    call()  # runtimes start their threads on the first call
    pin_threads(cores)
    seconds = measure.seconds / measure.rounds
    if measure.warmup is None:
        warm_up(call, most_seconds=seconds / 2)
    else:
        time_calls(call, 0, measure.warmup)
    if measure.iterations:
        calls = len(range(number, measure.iterations, measure.rounds))
        return Round(load_seconds, time_calls(call, 0, calls))
    return Round(load_seconds, time_calls(call, seconds, ceil(MIN_CALLS / measure.rounds)))


def _open(loader: Loader, artifact: Path, cores: Sequence[int]) -> Session:
    sched_setaffinity(0, cores)
    return loader(artifact, len(cores))


def _peak_memory_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
