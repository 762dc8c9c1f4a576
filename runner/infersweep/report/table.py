"""Results as a table: the rows of results.csv, and a summary for the terminal."""

import math
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from infersweep.errors import listing
from infersweep.manifest import DEFAULT_SCOPE
from infersweep.results.measurements import Measurements
from infersweep.results.records import Result
from infersweep.results.verdict import Verdict

WIDTH = 100
_ALWAYS = [n for n in Measurements.model_fields if n not in ("truncated", "peak_device_memory_mb")]


def rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    names = sorted(name for result in results for name in result.metrics.model_dump())
    measured = dict.fromkeys([*_ALWAYS, *names])
    has_hosts = any(result.host for result in results)
    return [
        result.settings()
        | ({"host": result.host} if has_hosts else {})
        | {"status": result.status, "reason": result.reason}
        | (measured | result.metrics.model_dump())
        | {"meets_goal": result.meets_goal, "recommended": result.recommended}
        for result in results
    ]


def print_verdicts(verdicts: Sequence[Verdict]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    for verdict in verdicts:
        console.print()
        console.print(title(verdict.results[0]), style="bold")
        console.print(_table(verdict.results))
        for reason in filter(None, dict.fromkeys(result.reason for result in verdict.results)):
            jobs = [result.job for result in verdict.results if result.reason == reason]
            console.print(f"{listing(jobs, 4)}: {reason}", style="dim")
        console.print()
        console.print(verdict.advice, style="bold")
        for caveat in verdict.caveats:
            console.print(caveat)


def title(result: Result) -> str:
    cohort = result.cohort
    data = f", {cohort.dataset}" if cohort.dataset else ""
    data += "" if cohort.scope == DEFAULT_SCOPE else f", {cohort.scope}"
    data += "" if cohort.device == "cpu" else f", on {cohort.device}"
    machine = f"; {cohort.threads} threads of {cohort.cpu}" if cohort.cpu else ""
    return f"{cohort.model} at {cohort.input_shape}{data}{machine}"


def columns(results: Sequence[Result]) -> dict[str, str]:
    """The summary's headers, each with the template of its cells."""
    metric = next((result.scoring.metric for result in results if result.scoring), None)
    numbers = {
        "p50 ms": "{latency_p50_ms:.4g}",
        "speedup (95%)": "{speedup:.2f}x ({speedup_low:.2f}-{speedup_high:.2f})",
        "MB": "{model_size_mb:.1f}",
    }
    if metric:
        numbers |= {metric: f"{{{metric}:.3f}}", "retention": "{retention:.1%}"}
    else:
        numbers["max diff"] = "{output_max_abs_diff:.1e}"
    return numbers


def ranked(results: Sequence[Result]) -> list[Result]:
    """Sorts by speedup, which is comparable across machines."""
    return sorted(results, key=lambda r: (-r.metrics.speedup, r.metrics.latency_p50_ms or math.inf))


def _table(results: Sequence[Result]) -> Table:
    numbers = columns(results)
    table = Table(
        Column("job", overflow="fold"),
        *(Column(header, justify="right", no_wrap=True) for header in numbers),
        Column("verdict", no_wrap=True),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for result in ranked(results):
        cells = [cell(template, result) for template in numbers.values()]
        style = "bold green" if result.recommended else None
        table.add_row(Text(result.job), *cells, word(result), style=style)
    return table


def cell(template: str, result: Result) -> str:
    values = result.metrics.model_dump()
    if result.metrics.speedup_high > 1000:  # a few rounds that disagree set no upper bound
        values["speedup_high"] = math.inf
    try:
        return template.format_map(values)
    except KeyError:
        return ""


def word(result: Result) -> str:
    if result.status != "ok":
        return result.status
    return "recommended" if result.recommended else "ok" if result.meets_goal else "misses goal"
