"""Judges a cohort against its goal, recommends one job, and says how sure that is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt

from infersweep.base import stats
from infersweep.results.records import Result

MOST_TRUNCATED = 0.05
_WORST_HIT = 100
MOST_BUSY = 0.08


@dataclass(frozen=True)
class Verdict:
    results: list[Result]
    advice: str
    """One sentence: what to use, or why nothing can be recommended."""
    caveats: list[str]

    @property
    def winner(self) -> Result | None:
        return next((result for result in self.results if result.recommended), None)


def judge(results: Sequence[Result]) -> list[Verdict]:
    cohorts: dict[str, list[Result]] = {}
    for result in results:
        cohorts.setdefault(result.baseline, []).append(result)
    return [_judge_cohort(cohort) for cohort in cohorts.values()]


def timed_apart(results: Sequence[Result]) -> bool:
    """On a cluster each job has its own machine and moment, so only its speedup compares."""
    return any(result.host for result in results if result.status == "ok")


def succeeded(verdicts: Sequence[Verdict]) -> bool:
    results = [result for verdict in verdicts for result in verdict.results]
    return (
        all(result.status in ("ok", "unsupported") for result in results)
        and any(result.status == "ok" and result.requested for result in results)
        and all(verdict.winner for verdict in verdicts)
    )


def cost(result: Result | None) -> float:
    """What a sweeper minimises: a job's share of the baseline's time, if it meets the goal.

    A job that misses the goal costs more than any that meets it, and a failed job costs the most.
    """
    if not result or not result.timed:
        return 3 * _WORST_HIT
    if any(_shortfalls(result)):
        return _WORST_HIT * (2 - min(1, result.metrics.retention or 0))
    return min(1 / result.metrics.speedup, _WORST_HIT * 0.99)


def _judge_cohort(cohort: list[Result]) -> Verdict:
    baseline = next((result for result in cohort if result.job == result.baseline), None)
    doubt = _doubt(baseline, cohort)
    results = []
    for result in cohort:
        if result.status == "ok":
            reason = " ".join(_shortfalls(result))
            result = result.replace(reason=reason, meets_goal=not (reason or doubt))
        results.append(result.replace(recommended=False))
    ranked = sorted((r for r in results if r.meets_goal), key=lambda r: -r.metrics.speedup)
    notes = list(dict.fromkeys(note for result in results for note in result.notes))
    if (busy := max(result.busy for result in results)) > MOST_BUSY:
        notes.append(
            f"The machine was busy: other work took up to {busy:.0%} of a core during the timing. "
            "Run again when it is quiet."
        )
    if timed_apart(results):
        notes.append(
            "Each job was timed on its node, beside a baseline of its own. Compare their speedups, "
            "not their milliseconds."
        )
    if not ranked:
        why = doubt or "no job meets the goal."
        return Verdict(results, f"Nothing is recommended: {why}", notes)
    winner = ranked[0]
    results = [result.replace(recommended=result is winner) for result in results]
    return Verdict(results, _advice(winner), [*_caveats(ranked), *notes])


def _doubt(baseline: Result | None, cohort: Sequence[Result]) -> str:
    """Says why the cohort's baseline cannot be trusted. Empty if it can."""
    if not baseline or baseline.status != "ok":
        if not any(result.status == "ok" for result in cohort):
            return "no job ran."
        return "the baseline did not run. Fix it, or name another with baseline=BACKEND."
    if baseline.doubt:
        return baseline.doubt
    if not (scoring := baseline.scoring) or scoring.metric == "agreement":
        return ""
    score, chance = baseline.metrics[scoring.metric], scoring.chance
    variance = chance * (1 - chance) if scoring.variance is None else scoring.variance
    noise = sqrt(variance / scoring.examples)
    if score > min(chance + 2 * noise, chance + (1 - chance) / 4):
        return ""
    has_classes = not {"spearman", "exact_match", "ndcg10", "map"} & {
        *baseline.metrics.model_dump()
    }
    mapping = " Map them, as in 'dataset.labels={0: NAME, 1: NAME}'." * has_classes
    mapping += " Check model.labels and model.image." * (scoring.metric == "map")
    return (
        f"the baseline's {scoring.metric} is {score:.3f}, no better than guessing, so the data's "
        f"labels may not be the model's.{mapping}"
    )


def _shortfalls(result: Result) -> Iterator[str]:
    goal, metrics = result.goal, result.metrics
    if not result.timed:
        yield "Its baseline was not timed beside it."
    if result.lossy and not result.scoring:
        yield "Lossy and not scored: give dataset.path to learn what it costs."
    if metrics.retention is not None and metrics.retention < goal.min_retention - 1e-12:
        kept = f"{metrics.retention:.2%}{_of_weakest(result)}"
        yield f"Keeps {kept}, under the goal of {goal.min_retention:.2%}."
        if result.risk:
            yield result.risk
    if goal.max_latency_ms and (latency := metrics.latency_p50_ms) > goal.max_latency_ms:
        yield f"Takes {latency:.3g} ms, over the goal of {goal.max_latency_ms:g}."
    if goal.max_size_mb and (size := metrics.model_size_mb) > goal.max_size_mb:
        yield f"Is {size:.4g} MB, over the goal of {goal.max_size_mb:g}."


def _advice(winner: Result) -> str:
    metrics = winner.metrics
    use = f"Use {winner.job}: {metrics.latency_p50_ms:.3g} ms"
    if winner.job == winner.baseline:
        return f"{use}; nothing that meets the goal is faster than this baseline."
    faster = f"{use}, {metrics.speedup:.2f}x as fast as {winner.baseline}"
    if not winner.scoring:
        return f"{faster}, with the same {'losses' if 'loss' in winner.curves else 'outputs'}."
    if winner.scoring.metric == "agreement":
        return f"{faster}, and in {metrics['agreement']:.1%} agreement with it."
    kept = _of_weakest(winner) or f" of its {winner.scoring.metric}"
    return f"{faster}, with {metrics.retention:.1%}{kept}."


def _of_weakest(result: Result) -> str:
    """Says what `retention` is about, if that is not the main metric."""
    is_main = not result.scoring or result.scoring.weakest in ("", result.scoring.metric)
    return "" if is_main else " of its macro F1"


def _caveats(ranked: Sequence[Result]) -> Iterator[str]:
    winner, metrics, scoring = ranked[0], ranked[0].metrics, ranked[0].scoring
    if scoring and (low := metrics.retention_low) < winner.goal.min_retention:
        yield (
            f"With {scoring.examples} examples its retention may be as low as {low:.1%}, under "
            "the goal. Score more to be sure."
        )
    if (limit := winner.goal.max_latency_ms) and max(winner.round_medians_ms) > limit:
        yield f"Some of its rounds took longer than the goal of {limit:g} ms."
    for second in ranked[1:2]:
        rounds = ([[ms / r.baseline_ms] for ms in r.round_medians_ms] for r in (winner, second))
        if stats.speedup(*rounds).low <= 1:
            advice = "Raise measure.seconds to tell them apart."
            yield f"{second.job} is as fast, within the noise. {advice}"
    if (cut := metrics.truncated) > MOST_TRUNCATED:
        is_longest = scoring and scoring.at_limit
        advice = " the model's limit." if is_longest else ". Try a longer input_shape."
        yield f"{cut:.0%} of the examples were cut to fit{advice}"
    if scoring and scoring.padded and scoring.median_length:
        length = int(winner.cohort.input_shape.rpartition("x")[2])
        if length > 2 * scoring.median_length:
            yield (
                f"It always pays for {length} tokens, and your median example has "
                f"{scoring.median_length:.0f}: on such texts a dynamic shape may be faster."
            )
