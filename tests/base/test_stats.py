import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infersweep.base import stats
from infersweep.results.measurements import Measurements
from infersweep.serving.timing import time_calls, warm_up

ROUNDS = st.lists(st.lists(st.floats(1e-6, 1), min_size=1, max_size=5), min_size=3, max_size=3)


@given(ROUNDS, ROUNDS)
def test_a_speedup_lies_in_its_interval_and_inverts(ours, theirs):
    forward, backward = stats.speedup(ours, theirs), stats.speedup(theirs, ours)
    assert forward.low <= forward.value <= forward.high
    assert forward.low * backward.high == pytest.approx(1)


def test_the_speedup_interval_holds_the_truth_when_whole_rounds_drift():
    random = np.random.default_rng(0)

    def rounds(seconds):
        return seconds * random.lognormal(0, 0.05, (5, 1)) * random.lognormal(0, 0.1, (5, 30))

    intervals = [stats.speedup(rounds(1), rounds(2)) for _ in range(500)]
    assert 0.92 < np.mean([i.low <= 2 <= i.high for i in intervals]) < 0.99


@pytest.mark.parametrize("examples", [100, 872])
def test_the_retention_interval_holds_the_truth(examples):
    random, truth, held = np.random.default_rng(0), (0.9 * 0.98 + 0.1 * 0.08) / 0.9, []
    for _ in range(500):
        baseline = random.random(examples) < 0.9
        ours = random.random(examples) < np.where(baseline, 0.98, 0.08)
        interval = stats.retention(ours, baseline, lossy=True)
        held.append(interval.low <= truth <= interval.high)
    assert np.mean(held) > 0.93


def test_only_a_lossless_variant_is_certain_of_unchanged_answers():
    scores = [1] * 90 + [0] * 10
    assert stats.retention(scores, scores, lossy=False).low == 1
    assert stats.retention(scores, scores, lossy=True).low < 0.99


def test_p99_needs_a_hundred_calls():
    assert "latency_p99_ms" not in Measurements.of_calls([[0.001] * 99], batch=1)
    summary = Measurements.of_calls([[0.002] * 100], batch=4)
    assert (summary.latency_p99_ms, summary.throughput) == pytest.approx((2, 2000))


def test_timing_keeps_a_sample_for_every_call():
    calls = []
    assert len(time_calls(lambda: calls.append(1), seconds=0, at_least=7)) == len(calls) == 7
    warm_up(lambda: calls.append(1), most_seconds=0)
    assert len(calls) == 8
