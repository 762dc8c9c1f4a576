"""Steps that compare recorded outputs with the source's, and predictions with the baseline's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.base import stats
from infersweep.bench.recordings import VARIES, Paired, replay
from infersweep.bench.sessions import GRADES, LENGTHS, PREDICTIONS
from infersweep.errors import JobError, MismatchError, UnsupportedError
from infersweep.manifest import Record
from infersweep.results.measurements import Measurements
from infersweep.results.records import CHANGED, SCORING, Scoring
from infersweep.steps import Facts
from infersweep.tasks import comparator
from infersweep.tasks.base import Examples, Grades, Scored, Task

CHECK = "check.json"


class Check(Record):
    """How an artifact's outputs compare with the source's."""

    distances: Measurements
    reason: str
    """Why the artifact fails. Empty if it passes."""
    is_checkable: bool

    @property
    def error(self) -> JobError | None:
        kind = MismatchError if self.is_checkable else UnsupportedError
        return kind(self.reason) if self.reason else None


def check(out: Path, ours: Path, exact: Path, task: Task, lossy: bool) -> Facts:
    """Compares two recordings, and saves a Check."""
    calls, reason = Paired(ours, exact, task.required_outputs), ""
    if is_random := ours != exact and (exact / VARIES).exists():
        reason = (
            "The model draws random numbers, so it differs from itself and no variant can be "
            "checked. Export it with the noise as an input."
        )
    elif name := _undefined_output(exact):
        reason = (
            f"The source's output {name} is all NaN, so nothing can be checked. Give real inputs, "
            "as in dataset.path=FILE.npz."
        )
    elif ours != exact:
        varies = "It gives other outputs for the same inputs." * (ours / VARIES).exists()
        reason = comparator.mismatch(calls, None if lossy else task.tolerance) or varies
    largest, cosine = comparator.distances(calls)
    distances = Measurements(output_max_abs_diff=largest, output_cosine=cosine)
    found = Check(distances=distances, reason=reason, is_checkable=not is_random)
    (out / CHECK).write_text(found.model_dump_json(), encoding="utf-8")
    return Facts()


def _undefined_output(folder: Path) -> str | None:
    undefined: dict[str, bool] = {}
    for _, outputs in replay(folder):
        for name, array in outputs.items():
            if array.dtype.kind == "f" and array.size:
                undefined[name] = undefined.get(name, True) and bool(np.isnan(array).all())
    return next((name for name, is_undefined in undefined.items() if is_undefined), None)


def against_baseline(
    out: Path, ours: Path, baseline: Path | None, task: Task, examples: Examples, lossy: bool
) -> Facts:
    """Gives the job's metrics, and saves how it was scored and which answers changed."""
    predictions, grades = _read(ours)
    metrics, weakest = dict(grades.metrics), ""
    median_length, cut = json.loads((ours / LENGTHS).read_bytes())
    if median_length:
        metrics |= Measurements(truncated=cut).model_dump()
    if baseline:
        their_predictions, their_grades = _read(baseline)
        for name, value in grades.metrics.items():
            metrics[f"{name}_delta"] = value - their_grades.metrics[name]
            if their_grades.metrics[name]:
                metrics[f"{name}_retention"] = value / their_grades.metrics[name]
        mine, theirs = ([p["answer"] for p in side] for side in (predictions, their_predictions))
        details = [prediction["details"] for prediction in their_predictions]
        agreement = task.agreement(Scored(mine, theirs, Paired(ours, baseline), details))
        metrics |= agreement.metrics
        if not examples.labels:
            grades = agreement
            their_grades = Grades({}, {name: [1.0] * len(mine) for name in agreement.scores})
        most = np.inf if examples.labels else 1
        weakest, retention = _retention(grades, their_grades, lossy, most)
        metrics |= retention.model_dump()
        changed = list(_changed_answers(task, examples, mine, theirs))
        about = {"count": len(changed), "of": len(mine), "examples": changed}
        (out / CHANGED).write_text(json.dumps(about))
    scoring = Scoring(
        metric=task.main_metric if examples.labels else "agreement",
        weakest=weakest,
        examples=len(predictions),
        chance=grades.chance,
        variance=grades.variance,
        median_length=median_length,
    )
    (out / SCORING).write_text(scoring.model_dump_json())
    return Facts(metrics=metrics)


def _read(scored: Path) -> tuple[list[dict[str, Any]], Grades]:
    with (scored / PREDICTIONS).open() as lines:
        return list(map(json.loads, lines)), Grades(**json.loads((scored / GRADES).read_bytes()))


def _retention(own: Grades, base: Grades, lossy: bool, most: float) -> tuple[str, Measurements]:
    """A job must keep every metric, so this gives the one that it keeps least of, and how much."""
    each = {n: stats.retention(scores, base.scores[n], lossy) for n, scores in own.scores.items()}
    for name, values in own.resampled.items():
        wholes = own.metrics[name], base.metrics[name]
        each[name] = stats.resampled_retention(*wholes, values, base.resampled[name])
    if not (known := {name: interval for name, interval in each.items() if interval}):
        return "", Measurements()
    value, low, high = (min(most, *ends) for ends in zip(*known.values(), strict=True))
    weakest = min(known, key=lambda name: round(known[name].value, 9))
    return weakest, Measurements(retention=value, retention_low=low, retention_high=high)


def _changed_answers(
    task: Task, examples: Examples, ours: list[Any], baseline: list[Any]
) -> Iterator[dict[str, Any]]:
    labels = examples.labels or [None] * len(ours)
    rows = zip(task.questions(examples), ours, baseline, labels, strict=True)
    for row, (example, mine, theirs, label) in enumerate(rows, 1):
        if task.differ(mine, theirs) and task.answer_text(mine, example):
            values = {"answer": mine, "baseline": theirs, "label": label}
            texts = {k: task.answer_text(v, example) for k, v in values.items() if v is not None}
            yield {"row": row, "input": task.input_text(example), **texts}
