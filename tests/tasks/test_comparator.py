"""The comparison behind the check, `agreement` and the search's estimate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from infersweep.tasks.comparator import distances, losses, mismatch
from infersweep.tasks.metrics import macro_f1_scores, number_agreements

SEEDS = st.integers(0, 9999)


def problem(ours, exact, tolerance=1e-3):
    return mismatch([({"y": np.asarray(ours)}, {"y": np.asarray(exact)})], tolerance)


def agreement(ours, exact):
    calls = [({"y": a}, {"y": b}) for a, b in zip(ours, exact, strict=True)]
    return 1 - np.mean(losses(calls))


def detections(seed, classes=8, examples=10):
    """Pixel boxes beside scores from 0 to 1."""
    values = np.random.default_rng(seed).random((examples, 1, 4 + classes, 30), np.float32)
    values[:, :, :4] *= 640
    return values


@pytest.mark.parametrize(
    ("ours", "exact", "reason"),
    [
        ([30025, 12], [30000, 7], "30025 for 30000 at [0]"),
        ([2**60 + 1], [2**60], "differs from the source's"),
        ([640.0, 480, 0.9], [640.0, 480, 0.3], "0.9 for 0.3 at [2]"),
        ([-3e38, 0.9], [-3e38, 0.3], "0.9 for 0.3 at [1]"),
        ([1.0, 6], [1.0, np.nan], "6 for nan"),
        ([np.inf], [-np.inf], "inf for -inf"),
        ([np.inf], [2.7e38], "NaN or infinity"),
        (["no"], ["yes"], "another text at [0]"),
        ([[1.0, 2]], [1.0, 2], "is 1x2, and the source's 2"),
        (1.5, 1.0, "1.5 for 1,"),
    ],
)
def test_what_one_tolerance_for_a_tensor_would_pass(ours, exact, reason):
    assert reason in problem(ours, exact)
    assert problem(exact, exact) == ""


def test_every_output_counts_by_name():
    a, b = np.zeros(2), np.ones(2)
    assert mismatch([({"b": b, "a": a}, {"a": a, "b": b})], 1e-3) == ""
    for tolerance in (1e-3, None):
        assert mismatch([({"a": a}, {"a": a, "b": b})], tolerance) == "Its output b is missing."
    assert losses([({"a": a}, {"a": a, "b": b})]) == [1]


def test_a_lossy_variant_may_differ_but_not_be_undefined():
    assert problem([5.0, 1], [1.0, 1], None) == problem([2], [3], None) == ""
    assert "nan for 1" in problem([np.nan], [1.0], None)


@given(SEEDS, st.lists(st.integers(0, 40), max_size=3), st.floats(-6, 6))
def test_rounding_is_no_mismatch_and_no_loss(seed, shape, magnitude):
    random = np.random.default_rng(seed)
    exact = random.standard_normal((3, *shape)) * 10**magnitude
    ours = exact + random.uniform(-1, 1, exact.shape) * 1e-5 * np.abs(exact).max(initial=0) / 10
    calls = [({"y": np.array(a)}, {"y": np.array(b)}) for a, b in zip(ours, exact, strict=True)]
    assert mismatch(calls, 1e-3) == ""
    assert np.mean(losses(calls)) < 1e-3
    assert distances(calls).cosine == pytest.approx(1)


@given(SEEDS, st.sampled_from([1, 8, 1000]), st.booleans())
def test_one_zeroed_score_among_boxes_is_seen(seed, classes, channels_last):
    exact = detections(seed, classes, examples=2)
    ours = exact.copy()
    ours[:, :, 4 + seed % classes] = 0
    if channels_last:
        ours, exact = ours.swapaxes(2, 3), exact.swapaxes(2, 3)
    assert "is off the source's: 0 for" in problem(ours[0], exact[0])
    assert agreement(ours, exact) < 0.97


def test_noise_costs_its_share_of_each_parts_variance():
    exact = detections(0, examples=50)
    noise = np.random.default_rng(1).standard_normal(exact.shape)
    ours = exact + 0.1 * noise * exact.std((0, 1, 3), keepdims=True)
    assert agreement(ours, exact) == pytest.approx(0.99, abs=0.001)


def test_one_example_tells_rounding_from_ruin():
    random = np.random.default_rng(0)
    logits = random.standard_normal((1, 1, 1000))
    assert agreement(logits + 0.01 * random.standard_normal(logits.shape), logits) > 0.999
    assert agreement(np.array([[640.0, 480, 90, 50, 0]]), np.array([[640, 480, 90, 50, 0.9]])) < 0.7


def test_a_constant_model_scores_near_zero():
    exact = 0.9 + 0.02 * np.random.default_rng(0).standard_normal(200)
    assert np.mean(number_agreements([0.9] * 200, exact.tolist())) < 0.01


def test_a_rare_event_counts_as_much_as_a_common_one():
    exact = detections(0, examples=300)
    exact[1:, :, 5] = 0
    ours = exact.copy()
    ours[0, :, 5] = 0
    assert agreement(ours, exact) < 0.75
    labels = np.array([[1]] + [[0]] * 299)
    assert agreement(labels * 0, labels) == pytest.approx(0.5, abs=0.01)


def test_calls_of_other_lengths_are_compared_by_channel_and_another_shape_is_lost():
    random = np.random.default_rng(0)
    exact = [random.random((rows, 2)) * [640, 1] for rows in (5, 0, 9, 7)]
    assert agreement([one * [1, 0] for one in exact], exact) < 0.3
    assert agreement([*exact[:3], exact[3][:6]], exact) == 0.75


@given(SEEDS)
def test_the_examples_scores_average_to_macro_f1(seed):
    found, wanted = np.random.default_rng(seed).integers(0, 6, (2, 12)).tolist()
    scores = macro_f1_scores([{(c,)} for c in found], [{(c,)} for c in wanted])
    expected = f1_score(wanted, found, labels=sorted(set(wanted)), average="macro")
    assert np.mean(scores) == pytest.approx(expected)
