"""Fills the page's template."""

import json
import shlex
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2

from infersweep import table
from infersweep.files import write_whole
from infersweep.judge import Verdict
from infersweep.report.charts import cohort_charts, shape_charts
from infersweep.result import CHANGED

PAGE = "report.html"
_MOST_CHANGED = 8


def write_page(path: Path, verdicts: Sequence[Verdict], folders: Mapping[str, Path]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    plotly = Path(getattr(find_spec("plotly"), "origin", "")).parent  # importing it is slow
    page = environment.get_template("page.html").render(
        models=", ".join(dict.fromkeys(v.results[0].cohort.model for v in verdicts)),
        cohorts=[_cohort(verdict, folders) for verdict in verdicts],
        by_shape=list(shape_charts(verdicts)),
        plotly=(plotly / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
    write_whole(path, page)


def _cohort(verdict: Verdict, folders: Mapping[str, Path]) -> dict[str, Any]:
    winner, columns = verdict.winner, table.columns(verdict.results)
    results = table.ranked(verdict.results)
    files = {r.job: folders[r.job] / "benchmark" / CHANGED for r in results}
    changed = {job: json.loads(file.read_bytes()) for job, file in files.items() if file.exists()}
    return {
        "title": table.title(results[0]),
        "verdict": verdict,
        "command": winner
        and winner.serves
        and shlex.join(["infersweep", "export", _near(folders[winner.job]), "exported"]),
        "columns": list(columns),
        "rows": [
            {
                "result": result,
                "word": table.word(result),
                "cells": [table.cell(template, result) for template in columns.values()],
            }
            for result in results
        ],
        "charts": list(cohort_charts(verdict, folders)),
        "changed": [item for item in changed.items() if item[1]["count"]][:_MOST_CHANGED],
    }


def _near(folder: Path) -> str:
    """From the working folder, so that the page tells no one where that lies."""
    folder, here = folder.absolute(), Path.cwd()
    return str(folder.relative_to(here) if folder.is_relative_to(here) else folder)
