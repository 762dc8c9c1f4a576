"""Sets a job's predictions beside its baseline's."""

import json
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from infersweep import stats
from infersweep.plan import Job
from infersweep.result import Scoring
from infersweep.serving.pipeline import ANY_SIZE, Setup
from infersweep.steps import Artifact
from infersweep.tasks.base import Task

_MOST_SHOWN, _LONGEST_SHOWN = 20, 300


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    predictions: list[dict[str, Any]]
    scoring: Scoring


def read_scores(job: Job, scored: Artifact, setup: Setup) -> Scores:
    assert job.examples is not None
    with (scored.folder / "predictions.jsonl").open() as lines:
        predictions = [json.loads(line) for line in lines]
    metrics = json.loads((scored.folder / "grades.json").read_bytes())
    lengths = [prediction["length"] for prediction in predictions if prediction["length"]]
    scoring = Scoring(
        metric=job.task.main_metric if job.examples.labels else "agreement",
        examples=len(predictions),
        chance=job.examples.chance,
        median_length=median(lengths) if lengths else None,
        padded=bool(lengths) and setup.gears[0][1] != ANY_SIZE,
    )
    return Scores(metrics, predictions, scoring)


def changed_answers(job: Job, ours: Scores, baseline: Scores) -> dict[str, Any]:
    """How many differ from the baseline's, and the first few as a person can read them."""
    assert job.examples is not None
    task, count, shown = job.task, 0, list[dict[str, str]]()
    for example, mine, theirs in zip(
        job.examples.inputs, ours.predictions, baseline.predictions, strict=True
    ):
        if mine["answer"] != theirs["answer"] and task.answer_text(mine["answer"], example):
            count += 1
            if len(shown) < _MOST_SHOWN:
                values = {
                    "answer": mine["answer"],
                    "baseline": theirs["answer"],
                    "label": mine.get("label"),
                }
                texts = {
                    k: task.answer_text(v, example) or ""
                    for k, v in values.items()
                    if v is not None
                }
                shown.append({"input": task.input_text(example)[:_LONGEST_SHOWN], **texts})
    return {"count": count, "of": len(ours.predictions), "examples": shown}


def against_baseline(
    task: Task, ours: Scores, baseline: Scores | None, lossy: bool
) -> dict[str, float]:
    metrics = dict(ours.metrics)
    if ours.scoring.median_length:
        metrics["truncated"] = fmean(prediction["truncated"] for prediction in ours.predictions)
    if baseline is None:
        return metrics
    for name, value in ours.metrics.items():
        metrics[f"{name}_delta"] = value - baseline.metrics[name]
        if baseline.metrics[name]:
            metrics[f"{name}_retention"] = value / baseline.metrics[name]
    pairs = list(zip(ours.predictions, baseline.predictions, strict=True))
    agrees = [task.agreement(mine["answer"], theirs["answer"]) for mine, theirs in pairs]
    metrics["agreement"] = fmean(agrees)
    if ours.scoring.metric == "agreement":
        interval = stats.retention(agrees, [1.0] * len(agrees), lossy)
        return metrics | {name: min(1.0, value) for name, value in interval.items()}
    mine, theirs = ([pair[side]["score"] for pair in pairs] for side in (0, 1))
    return metrics | stats.retention(mine, theirs, lossy)
