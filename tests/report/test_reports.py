"""`report`, `compare`, and the page in a real browser."""

import json
import os
import shutil

import numpy as np
import pytest

from infersweep.cli import main
from infersweep.report.joining import join
from support.results import COHORT, result


def test_report_joins_one_machines_sweeps_and_keeps_others_apart(saved, tmp_path):
    other = {"cohort": COHORT.replace(cpu="other")}
    saved(tmp_path / "a", result("base", 10), result("x", 5))
    saved(tmp_path / "b", result("base", 10), result("y", 4))
    saved(tmp_path / "c", result("base", 10, **other), result("z", 1, **other))
    verdicts, _ = join([tmp_path / name for name in "abc"])
    assert [(len(verdict.results), verdict.winner.job) for verdict in verdicts] == [
        (4, "b/y"),
        (2, "c/z"),
    ]


@pytest.mark.parametrize(
    ("new", "status", "verdict"),
    [
        (result("x", 5.2), 0, "same"),
        (result("x", 4), 0, "faster"),
        (result("x", 5.75), 1, "**slower**"),
        (result("x", 5.75).replace(round_medians_ms=(5, 5.75, 6.5)), 0, "within the noise"),
        (result("x", 9.95).replace(round_medians_ms=(4, 9.95, 20)), 1, "**inconclusive: it may"),
        (result("x", 5, metrics={"accuracy": 0.88}), 1, "**lost accuracy**"),
        (result("x", 5, environment={"data": "b"}), 1, "inconclusive: scored on other examples"),
        (result("x", 5, status="failed", reason="a | b"), 1, r"stopped working (failed): a \| b"),
        (result("y", 5), 0, "not in the new sweep"),
    ],
)
def test_compare(saved, tmp_path, capsys, new, status, verdict):
    old = saved(tmp_path / "old", result("base", 10), result("x", 5))
    assert main(["compare", old, saved(tmp_path / "new", result("base", 10), new)]) == status
    assert verdict in capsys.readouterr().out.splitlines()[3]


@pytest.mark.parametrize(
    ("base", "x", "handover", "status"),
    [
        (1.15, 1.15, 4, 0),
        (2, 2, 4, 1),
        (1.7, 1.7, 12, 0),
        (1.9, 1.9, 12, 1),
        (1.9, 3.8, 12, 1),
        (0.5, 1, 1.3, 1),
    ],
)
def test_compare_allows_for_the_drift_that_unchanged_jobs_show(
    saved, tmp_path, base, x, handover, status
):
    old = saved(
        tmp_path / "old", *(result(job, 5, round_handovers_us=[4] * 3) for job in ("base", "x"))
    )
    new = (
        result(job, 5 * n, round_handovers_us=[handover] * 3)
        for job, n in (("base", base), ("x", x))
    )
    assert main(["compare", old, saved(tmp_path / "new", *new)]) == status


def test_compare_goes_by_the_rounds_whose_cores_lay_alike(saved, tmp_path):
    old = saved(tmp_path / "old", result("base", 5, round_handovers_us=[4] * 3))
    for ms, status in [(5, 0), (6, 1)]:
        rounds = {"round_medians_ms": (ms, ms, 9, 9, 9), "round_handovers_us": (4, 4, 12, 12, 12)}
        new = saved(tmp_path / str(ms), result("base", 9).replace(**rounds))
        assert main(["compare", old, new]) == status


def test_on_another_cpu_compare_goes_by_the_speedup(saved, tmp_path):
    old = saved(tmp_path / "old", result("base", 10), result("x", 5))
    other = {"cohort": COHORT.replace(cpu="other")}
    for speedup, status in [(2, 0), (1.6, 1)]:
        jobs = [("base", 20, 1), ("x", 20 / speedup, speedup)]
        new = (result(job, ms, metrics={"speedup": s}, **other) for job, ms, s in jobs)
        assert main(["compare", old, saved(tmp_path / str(speedup), *new)]) == status


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    for flag in ("headless", "no-first-run", *(f"disable-{name}" for name in quiet)):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.real
@pytest.mark.parametrize(("jobs", "width"), [(3, 1280), (3, 390), (200, 1280), (200, 390)])
def test_the_page_works_offline_and_keeps_text_as_text(saved, browser, tmp_path, jobs, width):
    hostile, random = "<script>alert(1)</script><a href='x'>", np.random.default_rng(0)
    cohort = {"cohort": COHORT.replace(model=hostile)}
    results = [result("base", 10, metrics={"retention_high": 1}, **cohort)]
    results.append(result("<b>broken", 1, status="failed", reason=hostile, **cohort))
    for number in range(jobs - 2):
        kept = random.uniform(0.95, 1)
        metrics = {"retention": kept, "retention_low": kept - 0.01, "retention_high": kept + 0.01}
        results.append(result(f"<i>job{number}", random.uniform(2, 12), metrics=metrics, **cohort))
    folder = saved(tmp_path / "out", *results)
    changed = {
        "count": 1,
        "of": 9,
        "examples": [{"input": hostile, "answer": "=1+1", "baseline": "b"}],
    }
    (tmp_path / "out/<i>job0/benchmark/changed.json").write_text(json.dumps(changed))
    assert main(["report", folder, "--examples"]) == 0

    screen = {"width": width, "height": 2400, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get((tmp_path / "out/report.html").as_uri())
    browser.implicitly_wait(10)
    assert browser.find_elements("css selector", ".chart .boxlayer .box")
    ask = browser.execute_script
    assert browser.get_log("browser") == []
    assert ask("return performance.getEntriesByType('resource').length") == 0
    assert ask("return document.documentElement.scrollWidth") <= width
    assert ask("return document.body.innerText").count(hostile) >= 3
    assert "<i>job" in ask("return document.querySelectorAll('.chart')[1].textContent")
    for _ in range(2):
        browser.find_elements("css selector", ".jobs th button")[1].click()
    column = ask(
        "return [...document.querySelectorAll('.jobs td:nth-child(2)')].map(c => +c.innerText)"
    )
    assert (len(column), column) == (jobs, sorted(column, reverse=True))
