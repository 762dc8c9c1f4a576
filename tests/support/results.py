"""Made-up results of jobs."""

from infersweep.manifest import Goal
from infersweep.results.records import Cohort, Result, Scoring, Variant

COHORT = Cohort(
    model="m", input_shape="1x128", device="cpu", threads=2, scope="model", dataset="d", cpu="c"
)


SCORING = Scoring(metric="accuracy", examples=500, chance=0.5, median_length=100, padded=False)


def result(job, ms, goal=None, metrics=None, **fields):
    measured = {
        **dict.fromkeys(["speedup", "speedup_low", "speedup_high"], 10 / ms),
        **dict.fromkeys(["retention", "retention_low"], 1.0),
        **{"latency_p50_ms": ms, "model_size_mb": 100, "accuracy": 0.9},
    }
    usual = {"status": "ok", "lossy": False, "scoring": SCORING, "cohort": COHORT}
    return Result(
        job=job,
        baseline="base",
        variant=Variant(backend=job, optimization="none", quantization="none", precision="fp32"),
        goal=Goal(**dict.fromkeys(Goal.model_fields) | {"min_retention": 0.99} | (goal or {})),
        metrics=measured | (metrics or {}),
        round_medians_ms=(ms * 0.98, ms, ms * 1.02)[:: 1 if job < "b" else -1],
        **usual | {"requested": True} | fields,
    )
