import csv

import pytest

from infersweep.base.files import write_table
from infersweep.report.table import print_verdicts, rows
from infersweep.results.measurements import Measurements
from infersweep.results.verdict import judge, succeeded
from support.results import COHORT, SCORING, result


def verdict(*others):
    (only,) = judge([result("base", 10), *others])
    return only


@pytest.mark.parametrize(
    ("fastest", "reason"),
    [
        (result("x", 1, metrics={"retention": 0.53}, risk="No VNNI."), "Keeps 53.00%"),
        (result("x", 1, lossy=True, scoring=None), "Lossy and not scored"),
        (result("x", 1, goal={"max_size_mb": 50}), "100 MB, over the goal of 50"),
        (result("x", 1, goal={"max_latency_ms": 0.5}), "1 ms, over the goal of 0.5"),
        (result("x", 1).replace(metrics=Measurements(latency_p50_ms=1)), "baseline was not timed"),
        (result("x", 1, status="mismatch", reason="NaN"), "NaN"),
    ],
)
def test_the_fastest_job_that_meets_the_goal_wins(fastest, reason):
    judged = verdict(fastest, result("y", 5))
    assert [r.job for r in judged.results if r.recommended] == ["y"]
    assert reason in judged.results[1].reason
    assert fastest.risk in judged.results[1].reason
    assert judged.advice == "Use y: 5 ms, 2.00x as fast as base, with 100.0% of its accuracy."


def test_a_baseline_near_chance_stops_the_recommendation():
    (judged,) = judge([result("base", 10, metrics={"accuracy": 0.09}), result("x", 1)])
    assert judged.winner is None
    assert "dataset.labels" in judged.advice
    assert not succeeded([judged])


@pytest.mark.parametrize(
    ("jobs", "caveat"),
    [
        ([result("x", 1, metrics={"retention_low": 0.97})], "as low as 97.0%"),
        ([result("a", 1), result("x", 1.01)], "x is as fast, within the noise"),
        ([result("x", 1, metrics={"truncated": 0.06})], "6% of the examples were cut"),
        (
            [result("x", 1, scoring=SCORING.replace(padded=True, median_length=20))],
            "always pays for 128 tokens",
        ),
    ],
)
def test_the_summary_says_what_is_unsure(jobs, caveat):
    (said,) = verdict(*jobs).caveats
    assert caveat in said


def test_success_needs_a_requested_job_and_no_failure():
    assert succeeded([verdict(result("x", 1, status="unsupported"))])
    assert not succeeded([verdict(result("x", 1, status="timeout"))])
    only_baseline = [result("base", 10, requested=False), result("x", 1, status="unsupported")]
    assert not succeeded(judge(only_baseline))


def test_users_text_stays_text_and_the_table_fits(tmp_path, capsys):
    judged = verdict(result("[red]x" + "-long" * 30, 1, cohort=COHORT.replace(model="=1+1")))
    write_table(tmp_path / "results.csv", rows(judged.results))
    with (tmp_path / "results.csv").open() as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["m", "'=1+1"]
    print_verdicts([judged])
    printed = capsys.readouterr().out
    assert "[red]x" in printed
    assert max(map(len, printed.splitlines())) <= 100
