"""What a worker does with a session: probe it, score it, time it, profile it."""

import json
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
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

from infersweep.backend import OperatorTime
from infersweep.base.gpu import Gpu
from infersweep.base.hardware import Cpu
from infersweep.base.spreadsheet import write_table
from infersweep.base.stats import same_placement
from infersweep.bench.recordings import record
from infersweep.manifest import Measure
from infersweep.serving.pipeline import ANY_SIZE, Pipeline, Prediction, Setup
from infersweep.serving.remote import GuestSession
from infersweep.serving.remote_worker import peak_memory_mb
from infersweep.serving.tensors import Arrays, Loader, Session, Shapes, feed_for
from infersweep.serving.timing import model_call, pin_threads, time_calls, time_turn
from infersweep.steps import Facts
from infersweep.tasks.base import Examples, Grades, Task
from infersweep.tasks.comparator import mismatch
from infersweep.workers.isolation import report_progress

MIN_CALLS = 30
PROFILED_SECONDS = 1
PREDICTIONS, GRADES = "predictions.jsonl", "grades.json"
VARIES = "varies"
"""A probe leaves this file if the same inputs gave other outputs."""


def probe(
    out: Path,
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    cpu: Cpu,
    gpu: Gpu | None,
    task: Task,
    shapes: Shapes,
    fixed: bool,
    brief: bool,
) -> Facts:
    """Records the outputs for the task's samples, or if `brief` for the first of them."""
    samples, curves = task.samples(shapes), dict[str, list[tuple[int, float]]]()
    free_on_gpu, before = gpu.free_mb() if gpu else 0, peak_memory_mb()
    session = open_session(loader, artifact, cores)

    def run(sample: Arrays) -> Arrays:
        return session.run(feed_for(session.inputs, sample))

    outputs = [run(sample) for sample in (samples[:1] if brief else samples)]
    metrics = {"peak_memory_mb": peak_memory_mb() - before}
    if isinstance(session, GuestSession):
        metrics["peak_memory_mb"] = session.guest.ask("memory")[0]["mb"]
    if gpu:  # runtimes keep the device memory that they once took, so this is the peak
        metrics["peak_device_memory_mb"] = free_on_gpu - gpu.free_mb()
    for number, own in enumerate(outputs):
        record(out, own)
        if task.trains and np.isfinite(own["loss"]):
            curves.setdefault("loss", []).append((number, float(own["loss"])))
    if not (brief or task.trains):
        if unpadded := task.unpadded_sample(shapes):  # padding must not change the answer
            record(out, outputs[-1] if fixed else run(unpadded), padded=fixed)
        if mismatch([(run(samples[0]), outputs[0])], task.tolerance):
            (out / VARIES).touch()
    return Facts(metrics=metrics, curves=curves)


def score(
    out: Path,
    *,
    artifact: Path,
    loader: Loader,
    cores: Sequence[int],
    cpu: Cpu,
    gpu: Gpu | None,
    task: Task,
    pipeline: type[Pipeline],
    setup: Setup,
    examples: Examples,
) -> Facts:
    """Saves a prediction for each example, its grade, and the outputs of those to be checked."""
    session, reported = open_session(loader, artifact, cores), perf_counter()
    opened, checked = task.open(pipeline, setup), set(task.checked_numbers(examples))
    padded = opened.padding is not None and setup.gears[0][1] != ANY_SIZE

    def predicted() -> Iterator[Prediction]:
        for number, rows in enumerate(opened.run(session, examples.inputs)):
            for _, outputs in rows if number in checked else ():
                record(out, dict(zip(setup.outputs, outputs, strict=True)), padded)
            yield opened.decode(rows)

    predictions, remaining = list[Prediction](), predicted()
    pin_threads(cores, lambda: predictions.extend(islice(remaining, 3)))
    for prediction in remaining:
        predictions.append(prediction)
        if perf_counter() - reported > 0.5:
            report_progress("scoring", len(predictions), len(examples.inputs))
            reported = perf_counter()
    grades = task.grade(predictions, examples.labels) if examples.labels else Grades({}, {})
    with (out / PREDICTIONS).open("w", encoding="utf-8") as file:
        for index, prediction in enumerate(predictions):
            line = vars(prediction)
            if examples.labels:
                own = grades.scores[task.main_metric][index]
                line = line | {"label": examples.labels[index], "score": own}
            print(json.dumps(line), file=file)
    (out / GRADES).write_text(json.dumps(vars(grades)))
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
    handover_seconds: float
    """0 if the cores were moved meanwhile."""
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
    handover, began = _handover_seconds(cores), perf_counter()
    session = open_session(loader, artifact, cores)
    seconds = session.load_seconds if isinstance(session, GuestSession) else perf_counter() - began
    timed = [_time(session, task, pipeline, turn, cores) for turn in turns]
    handover *= same_placement(handover, _handover_seconds(cores))
    return [Round(seconds, handover, *own) for own in timed]


def _handover_seconds(cores: Sequence[int]) -> float:
    """How long one core takes to get a buffer that another has written.

    A hypervisor moves virtual cores between dies, which can triple this and double a latency.
    """
    buffer, seconds = np.zeros(65_536, np.float32), []
    for core in islice(cycle((cores[0], cores[-1])), 15):
        sched_setaffinity(0, {core})
        seconds += time_calls(partial(np.add, buffer, 1, out=buffer), 0, at_least=1)
    return median(seconds)


def _time(
    session: Session, task: Task, pipeline: type[Pipeline] | None, turn: Turn, cores: Sequence[int]
) -> tuple[list[float], float]:
    def samples(shapes: Shapes) -> list[Arrays]:
        return [feed_for(session.inputs, sample) for sample in task.timed_samples(shapes)]

    measure = turn.measure
    counted = len(range(turn.number, measure.iterations or 0, measure.rounds))
    how: dict[str, Any] = {
        "cores": cores,
        "seconds": 0 if counted else measure.seconds / measure.rounds,
        "at_least": counted or ceil(MIN_CALLS / measure.rounds),
        "warmup": measure.warmup,
        "settling_seconds": measure.seconds / measure.rounds / 2,
    }
    if pipeline:
        for gear in turn.gears:  # a runtime may compile each when it first meets it
            session.run(samples(gear)[0])
        return time_turn(_whole_pipeline(task.open(pipeline, turn.setup), session, turn), **how)
    feeds = samples(turn.shapes)
    if isinstance(session, GuestSession):  # timed there, so that the pipe is no part of a call
        numbered = {f"{n} {name}": a for n, feed in enumerate(feeds) for name, a in feed.items()}
        reply, arrays = session.guest.ask("time", numbered, **how)
        seconds, busy = arrays["samples"].tolist(), reply["busy"]
    else:
        seconds, busy = time_turn(model_call(session, feeds), **how)
    # Real inputs differ in their work, so each must count as often as the others.
    return seconds[: len(seconds) - len(seconds) % len(feeds) * (not counted)] or seconds, busy


def _whole_pipeline(pipeline: Pipeline, session: Session, turn: Turn) -> Callable[[], object]:
    examples = list(turn.examples)
    random.Random(turn.number).shuffle(examples)  # a slow job sees few, so they must be typical
    endless, batch = cycle(examples), pipeline.setup.shape[0]
    return lambda: [pipeline.present(p) for p in pipeline.predict(session, islice(endless, batch))]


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
