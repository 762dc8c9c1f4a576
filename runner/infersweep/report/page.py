"""Writes report.html: one self-contained page with the verdicts, tables and charts."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from infersweep.base.files import near, write_whole
from infersweep.errors import InputError
from infersweep.report import table
from infersweep.report.charts import cohort_charts, shape_charts
from infersweep.results.records import CHANGED, Result
from infersweep.results.verdict import Verdict

_MOST_CHANGED, _MOST_SHOWN, _LONGEST_SHOWN = 8, 20, 300
_OUR_TITLE = b"<title>infersweep: "


def write_page(
    path: Path, verdicts: Sequence[Verdict], folders: Mapping[str, Path], with_examples: bool
) -> None:
    """People forward the page, so without `with_examples` it holds none of their data."""
    if path.exists() and _OUR_TITLE not in path.read_bytes()[:1000]:
        raise InputError(f"{path} is in the way: infersweep did not write it. Move it away.")
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    plotly = Path(getattr(find_spec("plotly"), "origin", "")).parent  # importing it is slow
    page = environment.get_template("page.html").render(
        models=", ".join(dict.fromkeys(v.results[0].cohort.model for v in verdicts)),
        cohorts=[_cohort(verdict, folders, with_examples) for verdict in verdicts],
        by_shape=list(shape_charts(verdicts)),
        plotly=(plotly / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
    )
    write_whole(path, page)


def _cohort(verdict: Verdict, folders: Mapping[str, Path], with_examples: bool) -> dict[str, Any]:
    winner, columns = verdict.winner, table.columns(verdict.results)
    results = table.ranked(verdict.results)
    files = {r.job: folders[r.job] / "benchmark" / CHANGED for r in results}
    changed = (_changed(job, file, with_examples) for job, file in files.items() if file.exists())
    export = near(folders[winner.job]) if winner and winner.serves else None
    return {
        "title": table.title(results[0]),
        "verdict": verdict,
        "command": export and shlex.join(["infersweep", "export", export, "exported"]),
        "columns": list(columns),
        "rows": [_row(result, columns.values()) for result in results],
        "charts": list(cohort_charts(verdict, folders)),
        "changed": list(islice((one for one in changed if one["count"]), _MOST_CHANGED)),
    }


def _row(result: Result, templates: Iterable[str]) -> dict[str, Any]:
    cells = [table.cell(template, result) for template in templates]
    return {"result": result, "word": table.word(result), "cells": cells}


def _changed(job: str, file: Path, with_examples: bool) -> dict[str, Any]:
    changed = json.loads(file.read_bytes())
    shown = changed["examples"][:_MOST_SHOWN]
    texts = ({key: str(text)[:_LONGEST_SHOWN] for key, text in one.items()} for one in shown)
    return {
        "job": job,
        "count": changed["count"],
        "of": changed["of"],
        "rows": [example["row"] for example in shown if "row" in example],  # format 1 has none
        "examples": [*texts] if with_examples else [],
    }
