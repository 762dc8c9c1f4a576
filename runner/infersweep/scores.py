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
        return metrics | stats.retention(agrees, [1.0] * len(agrees), lossy)
    mine, theirs = ([pair[side]["score"] for pair in pairs] for side in (0, 1))
    return metrics | stats.retention(mine, theirs, lossy)
