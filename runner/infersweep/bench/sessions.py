"""The functions that a worker runs on an artifact: probe, score, time and profile."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, cycle, islice
from os import sched_setaffinity
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean, median
from time import perf_counter
from typing import NamedTuple

import numpy as np

from infersweep.backend import OperatorTime
from infersweep.backend.targets import Target
from infersweep.base.files import write_table
from infersweep.base.stats import same_placement
from infersweep.bench.recordings import record
from infersweep.bench.scopes.model import RoundPart, Scope
from infersweep.results.measurements import Measurements
from infersweep.serving.pipeline import ANY_SIZE, Prediction, Setup
from infersweep.serving.tensors import Arrays, Shapes, feed_for
from infersweep.serving.timing import pin_threads, time_calls
from infersweep.steps import Facts
from infersweep.tasks.base import Examples, Grades, Task
from infersweep.workers.isolation import report_progress

PROFILED_SECONDS = 1
PREDICTIONS, GRADES = "predictions.jsonl", "grades.json"
LENGTHS = "lengths.json"
"""The median length of the texts, and the share of them that were cut."""


def probe(
    out: Path, artifact: Path, target: Target, scope: Scope, task: Task, shapes: Shapes, fixed: bool
) -> Facts:
    """Records the outputs for the task's samples, and the memory that they took."""
    samples, gpu = task.samples(shapes), target.gpu
    free_on_gpu, session = gpu.free_mb() if gpu else 0, target.open(artifact)

    def run(sample: Arrays) -> Arrays:
        return session.run(feed_for(session.inputs, sample))

    outputs = [run(sample) for sample in samples]
    memory = Measurements(peak_memory_mb=session.added_memory_mb())
    if gpu:  # runtimes keep the device memory that they once took, so this is the peak
        memory |= Measurements(peak_device_memory_mb=free_on_gpu - gpu.free_mb())
    for sample, own in zip(samples, outputs, strict=True):
        record(out, task.without_padding(sample, own))
    curves = scope.check(out, run, task, shapes, outputs, fixed)
    return Facts(metrics=memory.model_dump(), curves=curves)


def probe_once(out: Path, artifact: Path, target: Target, task: Task, shapes: Shapes) -> Facts:
    """Records the outputs for the first sample alone, at a shape that is slow to run."""
    session = target.open(artifact)
    record(out, session.run(feed_for(session.inputs, task.samples(shapes)[0])))
    return Facts()


def score(
    out: Path, artifact: Path, target: Target, task: Task, setup: Setup, examples: Examples
) -> Facts:
    """Saves a prediction and a grade for each example, and the outputs of those to be checked."""
    session = target.open(artifact)
    opened, checked = task.open(setup), set(task.checked_numbers(examples))
    padded = opened.padding is not None and setup.gears[0][1] != ANY_SIZE

    lengths, cut = list[int](), list[bool]()

    def predicted() -> Iterator[Prediction]:
        reported = perf_counter()
        for number, rows in enumerate(opened.run(session, examples.inputs)):
            for _, outputs in rows if number in checked else ():
                record(out, dict(zip(setup.outputs, outputs, strict=True)), padded)
            prediction = opened.decode(rows)
            lengths.extend([prediction.length] if prediction.length else ())
            cut.append(prediction.truncated)
            if perf_counter() - reported > 0.5:
                report_progress("scoring", number + 1, len(examples.inputs))
                reported = perf_counter()
            yield prediction

    first, remaining = list[Prediction](), predicted()
    pin_threads(target.cores, lambda: first.extend(islice(remaining, 3)))
    predictions = task.answers(chain(first, remaining), examples)
    (out / LENGTHS).write_text(json.dumps([median(lengths), fmean(cut)] if lengths else [None, 0]))
    grades = task.grade(predictions, examples.labels) if examples.labels else Grades({}, {})
    with (out / PREDICTIONS).open("w", encoding="utf-8") as file:
        for index, prediction in enumerate(predictions):
            line = vars(prediction)
            if examples.labels:
                line = line | {"label": examples.labels[index]}
            if grades.scores:
                line |= {"score": grades.scores[task.main_metric][index]}
            print(json.dumps(line), file=file)
    (out / GRADES).write_text(json.dumps(vars(grades)))
    return Facts()


class Round(NamedTuple):
    load_seconds: float
    handover_seconds: float
    """How long data took to pass between its cores; 0 if that changed during the round."""
    samples: list[float]
    busy: float
    """The share of a core that other processes took meanwhile."""


def time_round(
    artifact: Path, target: Target, scope: Scope, task: Task, parts: Sequence[RoundPart]
) -> list[Round]:
    """Loads an artifact once, and times each job that shares it."""
    handover, session = _handover_seconds(target.cores), target.open(artifact)
    timed = [scope.time(session, task, part) for part in parts]
    handover *= same_placement(handover, _handover_seconds(target.cores))
    return [Round(session.load_seconds, handover, *own) for own in timed]


def _handover_seconds(cores: Sequence[int]) -> float:
    """How long one core takes to get a buffer that another has written.

    A hypervisor moves virtual cores between dies, which can triple this and double a latency.
    """
    buffer, seconds = np.zeros(65_536, np.float32), []
    for core in islice(cycle((cores[0], cores[-1])), 15):
        sched_setaffinity(0, {core})
        seconds += time_calls(partial(np.add, buffer, 1, out=buffer), 0, at_least=1)
    return median(seconds)


def profile(
    out: Path, artifact: Path, profiler: str, target: Target, task: Task, shapes: Shapes
) -> None:
    sched_setaffinity(0, target.cores)
    sample, threads = task.samples(shapes)[0], len(target.cores)
    times: list[OperatorTime] = resolve_name(profiler)(artifact, threads, sample, PROFILED_SECONDS)
    kinds: Counter[str] = Counter()
    for operator in times:
        kinds[operator.kind] += operator.seconds  # type: ignore[assignment]

    def cost(seconds: float) -> dict[str, float]:
        return {"ms": round(seconds * 1e3, 5), "share": round(seconds / kinds.total(), 5)}

    ranked = sorted(times, key=lambda operator: -operator.seconds)
    out.mkdir(exist_ok=True)
    rows = [{"operator": o.name, "kind": o.kind} | cost(o.seconds) for o in ranked]
    write_table(out / "operators.csv", rows)
    write_table(out / "kinds.csv", [{"kind": k} | cost(total) for k, total in kinds.most_common()])
