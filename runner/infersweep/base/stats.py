"""95% intervals for ratios to the baseline: of latency, and of accuracy."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

Rounds = Sequence[Sequence[float]]
"""Seconds a call, grouped by round."""


class Interval(NamedTuple):
    value: float
    low: float
    high: float


def speedup(rounds: Rounds, baseline: Rounds) -> Interval:
    """Calls within one process resemble each other, so the round is the unit of the interval."""
    ratio = np.median(np.concatenate(baseline)) / np.median(np.concatenate(rounds))
    logs = np.log([np.median(b) / np.median(r) for b, r in zip(baseline, rounds, strict=False)])
    margin = np.exp(stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / np.sqrt(len(logs)))
    # Fast rounds hold more calls, so the ratio of all calls may lie off the rounds' own centre.
    centres = ratio, np.exp(logs.mean())
    return Interval(*map(float, (ratio, min(centres) / margin, max(centres) * margin)))


def unpaired_ratio(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """Bounds on the ratio of two runs' rounds, each one-sided at 95%.

    The interval is Yuen's, which trims the extremes: one odd round must not hide a change.
    """
    from scipy.stats import ttest_ind  # slow to import, and a sweep does not need it

    with warnings.catch_warnings(action="ignore"):  # of rounds that are all equal
        test = ttest_ind(np.log(ours), np.log(theirs), equal_var=False, trim=0.2)
        low, high = np.exp(test.confidence_interval(0.9))
    return float(low), float(high)


def same_placement(handover: float, other: float) -> bool:
    """Whether two times to pass data between cores differ only by noise. 0 is unknown."""
    return max(handover, other) < 1.5 * min(handover, other)


def retention(scores: Sequence[float], baseline: Sequence[float], lossy: bool) -> Interval | None:
    """The ratio of mean scores on the same examples, with a paired (delta method) interval.

    A lossy variant that changed no answer in a small sample may still change some. So, as in
    Bonett and Price's interval, the variance counts one more gain and one more loss than were seen.
    """
    ours, theirs = np.asarray(scores, float), np.asarray(baseline, float)
    if theirs.sum() <= 0:
        return None
    ratio = ours.sum() / theirs.sum()
    unseen = 2 if lossy or not np.allclose(ours, theirs, rtol=0, atol=1e-3) else 0
    margin = ndtri(0.975) * np.sqrt(np.square(ours - ratio * theirs).sum() + unseen) / theirs.sum()
    return Interval(*map(float, (ratio, max(0, ratio - margin), ratio + margin)))


def resampled_retention(
    ours: float, baseline: float, resampled: Sequence[float], resampled_baseline: Sequence[float]
) -> Interval | None:
    """The ratio of two scores, with a percentile interval from paired bootstrap resamples."""
    if baseline <= 0:
        return None
    pairs = zip(resampled, resampled_baseline, strict=True)
    ratios = [own / theirs for own, theirs in pairs if theirs > 0]
    low, high = np.quantile(ratios or [0], [0.025, 0.975])
    ratio = ours / baseline
    return Interval(ratio, min(ratio, float(low)), max(ratio, float(high)))
