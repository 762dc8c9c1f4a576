"""What a worker does with a session: probe it, score it, time it, profile it."""

import json
import random
import resource
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from math import ceil
from os import sched_setaffinity
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.backend import OperatorTime
from infersweep.isolation import report_progress
from infersweep.machine import Cpu, busy_seconds, pin_threads
from infersweep.manifest import Measure
from infersweep.serving.pipeline import Pipeline, Prediction, Setup
from infersweep.serving.tensors import Arrays, Loader, Session, Shapes, feed_for
from infersweep.spreadsheet import write_table
from infersweep.steps import Facts
from infersweep.tasks.base import Examples, Task
from infersweep.timing import WARMUP_BLOCK_SECONDS, time_calls, warm_up

MIN_CALLS = 30
PROFILED_SECONDS = 1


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
    session = open_session(loader, artifact, cores)
    for number, sample in enumerate(samples):
        outputs = session.run(feed_for(session.inputs, sample))
        np.savez(out / f"{number}.npz", *map(_numbers, outputs.values()), names=list(outputs))
    return Facts(metrics={"peak_memory_mb": _peak_memory_mb() - before})


def _numbers(output: NDArray[Any]) -> NDArray[Any]:
    """Texts are compared by a checksum."""
    if output.dtype.kind not in "OU":
        return output
    return np.array([zlib.crc32(str(text).encode()) for text in output.flat]).reshape(output.shape)


def score(
    out: Path,
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    cpu: Cpu,
    task: Task,
    pipeline: type[Pipeline],
    setup: Setup,
    examples: Examples,
) -> Facts:
    """Saves a prediction for each example, and its grade if there are labels."""
    session = open_session(loader, artifact, cores)
    predictions, reported = list[Prediction](), perf_counter()
    remaining = task.open(pipeline, setup).predict(session, examples.inputs)
    pin_threads(cores, lambda: predictions.extend(islice(remaining, 3)))
    for prediction in remaining:
        predictions.append(prediction)
        if perf_counter() - reported > 0.5:
            report_progress("scoring", len(predictions), len(examples.inputs))
            reported = perf_counter()
    grades = task.grade(predictions, examples.labels) if examples.labels else None
    with (out / "predictions.jsonl").open("w", encoding="utf-8") as file:
        for index, prediction in enumerate(predictions):
            line = vars(prediction)
            if grades and examples.labels:
                line = line | {"label": examples.labels[index], "score": grades.scores[index]}
            print(json.dumps(line), file=file)
    (out / "grades.json").write_text(json.dumps(grades.metrics if grades else {}))
    return Facts()


@dataclass(frozen=True)
class Turn:
    """One job's part of a round."""

    number: int
    shapes: Shapes
    gears: Sequence[Shapes]
    measure: Measure
    setup: Setup
    examples: Sequence[Any]
    """To cycle through, if the whole pipeline is timed."""


@dataclass(frozen=True)
class Round:
    load_seconds: float
    samples: list[float]
    busy: float
    """The share of a core that other processes took meanwhile."""


def time_round(
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    task: Task,
    turns: Sequence[Turn],
    pipeline: type[Pipeline] | None = None,
) -> list[Round]:
    """Times jobs that share an artifact, and so share its load."""
    began = perf_counter()
    session = open_session(loader, artifact, cores)
    load_seconds, rounds = perf_counter() - began, []
    for turn in turns:
        call: Callable[[], object]
        if pipeline:
            for gear in turn.gears:  # a runtime may compile each when it first meets it
                session.run(feed_for(session.inputs, task.samples(gear)[0]))
            call = _whole_pipeline(task.open(pipeline, turn.setup), session, turn)
        else:
            call = partial(session.run, feed_for(session.inputs, task.samples(turn.shapes)[0]))
        measure = turn.measure
        start(call, cores, measure.seconds / measure.rounds / 2 if measure.warmup is None else 0)
        began, others = perf_counter(), busy_seconds(cores)
        samples = _time(call, turn)
        busy = (busy_seconds(cores) - others) / max(
            perf_counter() - began, 0.2
        )  # it counts in 10 ms
        rounds.append(Round(load_seconds, samples, busy))
    return rounds


def _whole_pipeline(pipeline: Pipeline, session: Session, turn: Turn) -> Callable[[], object]:
    examples = list(turn.examples)
    random.Random(turn.number).shuffle(examples)  # a slow job sees few, so they must be typical
    endless, batch = cycle(examples), pipeline.setup.shape[0]
    return lambda: [pipeline.present(p) for p in pipeline.predict(session, islice(endless, batch))]


def _time(call: Callable[[], object], turn: Turn) -> list[float]:
    measure = turn.measure
    seconds = measure.seconds / measure.rounds
    time_calls(call, 0, measure.warmup or 0)
    if measure.iterations:
        return time_calls(call, 0, len(range(turn.number, measure.iterations, measure.rounds)))
    return time_calls(call, seconds, ceil(MIN_CALLS / measure.rounds))


def profile(
    out: Path,
    *,
    artifact: Path,
    profiler: Callable[[Path, int, Arrays, float], Sequence[OperatorTime]],
    cores: Sequence[int],
    task: Task,
    shapes: Shapes,
) -> None:
    sched_setaffinity(0, cores)
    times = profiler(artifact, len(cores), task.samples(shapes)[0], PROFILED_SECONDS)
    kinds: Counter[str] = Counter()
    for operator in times:
        kinds[operator.kind] += operator.seconds  # type: ignore[assignment]

    def cost(seconds: float) -> dict[str, float]:
        return {"ms": round(seconds * 1e3, 5), "share": round(seconds / kinds.total(), 5)}

    ranked = sorted(times, key=lambda operator: -operator.seconds)
    out.mkdir(exist_ok=True)
    write_table(
        out / "operators.csv",
        [{"operator": o.name, "kind": o.kind} | cost(o.seconds) for o in ranked],
    )
    write_table(
        out / "kinds.csv", [{"kind": kind} | cost(seconds) for kind, seconds in kinds.most_common()]
    )


def open_session(loader: Loader, artifact: Path, cores: Sequence[int]) -> Session:
    sched_setaffinity(0, cores)
    return loader(artifact, len(cores))


def start(call: Callable[[], object], cores: Sequence[int], warm_up_seconds: float) -> None:
    """Runtimes start their threads, and some compile, on the first call."""
    call()
    block: list[float] = []
    pin_threads(cores, lambda: block.extend(time_calls(call, WARMUP_BLOCK_SECONDS, at_least=1)))
    if warm_up_seconds:
        warm_up(call, warm_up_seconds, previous=median(block))


def _peak_memory_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
