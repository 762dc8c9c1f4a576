"""Plotly figures, as plain data. The browser draws each when it scrolls into view."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from infersweep.report.table import ranked
from infersweep.results.measurements import Measurements
from infersweep.results.records import Result
from infersweep.results.verdict import Verdict, timed_apart

Figure = dict[str, Any]
_GREEN, _BLUE, _ORANGE, _GREY = "#1a7f37", "#2f6fba", "#c4691a", "#8a919a"
_LEGEND = {_GREEN: "recommended", _BLUE: "meets the goal", _ORANGE: "misses it"}
_MOST_ROWS, _MOST_LABELS = 20, 6


@dataclass(frozen=True)
class _Axis:
    relative: bool
    """Times from several machines are drawn as shares of each one's baseline."""

    @property
    def unit(self) -> str:
        return "share of the baseline's time" if self.relative else "ms"

    def place(self, result: Result, ms: Any) -> Any:
        return ms / result.baseline_ms if self.relative else ms

    def median(self, result: Result) -> Any:
        return self.place(result, result.metrics.latency_p50_ms)

    def spread(self, result: Result) -> list[float]:
        """Its fastest round, its median and its slowest round."""
        rounds, middle = result.round_medians_ms, result.metrics.latency_p50_ms
        return [self.place(result, ms) for ms in (min(rounds), middle, max(rounds))]


def cohort_charts(verdict: Verdict, folders: Mapping[str, Path]) -> Iterator[Figure]:
    timed = ranked([result for result in verdict.results if result.status == "ok"])
    axis = _Axis(relative=timed_apart(timed))
    if scored := [result for result in timed if result.metrics.retention is not None]:
        yield _trade_off(scored, axis)
    if timed:
        yield _distributions(timed[:_MOST_ROWS], folders, axis)
    if tuned := [result for result in timed if "tuning_latency_ms" in result.curves]:
        curves = {r.job: r.curves["tuning_latency_ms"] for r in tuned}
        yield _lines("Tuning", "trials", "estimated latency, ms", curves, line={"shape": "hv"})
    if losses := {r.job: r.curves["loss"] for r in verdict.results if "loss" in r.curves}:
        yield _lines("Loss over the checked steps", "step", "loss", losses)
    if profiled := [r for r in timed if (folders[r.job] / "profiling" / "kinds.csv").exists()]:
        yield _operators(profiled[:_MOST_LABELS], folders, axis)


def shape_charts(verdicts: Sequence[Verdict]) -> Iterator[Figure]:
    """Gives a chart for each set of cohorts that differ only in shape."""
    families: dict[Any, dict[str, dict[str, float]]] = {}
    timed = [r for verdict in verdicts for r in verdict.results if r.status == "ok"]
    axis = _Axis(relative=timed_apart(timed))
    for result in timed:
        series = families.setdefault(result.cohort.replace(input_shape=""), {})
        name = "-".join(part for part in result.job.split("-") if part != result.cohort.input_shape)
        series.setdefault(name, {})[result.cohort.input_shape] = axis.median(result)
    for cohort, series in families.items():
        if any(len(points) > 1 for points in series.values()):
            lines = {name: [(_text(x), y) for x, y in own.items()] for name, own in series.items()}
            title = f"Latency by shape: {cohort.model}, {cohort.threads} threads of {cohort.cpu}"
            figure = _lines(title, "input shape", f"median, {axis.unit}", lines)
            figure["layout"]["xaxis"]["type"] = "category"
            yield figure


def _trade_off(results: Sequence[Result], axis: _Axis) -> Figure:
    front: list[Result] = []
    for result in results:  # the fastest first
        if not front or (result.metrics.retention or 0) > (front[-1].metrics.retention or 0):
            front.append(result)

    def place(group: Sequence[Result]) -> Figure:
        return {"x": list(map(axis.median, group)), "y": [r.metrics.retention for r in group]}

    is_crowded = len(results) > _MOST_ROWS
    labelled = [] if is_crowded else [*front[:_MOST_LABELS], results[-1]]
    line = {"shape": "hv", "color": _GREY, "width": 1}
    style = {"name": "Pareto front", "mode": "lines", "line": line, "hoverinfo": "skip"}
    traces = [place(front) | style]
    for colour, name in _LEGEND.items():
        group = [result for result in results if _colour(result) == colour]
        faint = colour + ("40" if is_crowded and colour != _GREEN else "a0")
        across, up = list(map(axis.spread, group)), [_retention_span(r.metrics) for r in group]
        labels = [_text(r.job) if r.recommended or r in labelled else "" for r in group]
        traces.append(
            place(group)
            | {"name": name, "mode": "markers+text", "marker": {"color": colour, "size": 9}}
            | {"text": labels, "textposition": "top right", "cliponaxis": False}
            | {"hovertext": [_text(result.job) for result in group]}
            | {"hovertemplate": "%{hovertext}<br>%{x:.3~r}, %{y:.2%}<extra></extra>"}
            | {"error_x": _bars(across, faint), "error_y": _bars(up, faint)}
        )
    goal = results[0].goal
    rule = {"type": "line", "line": {"dash": "dot", "color": _GREEN, "width": 1}}
    rule |= {"label": {"text": "goal", "textposition": "end"}}
    kept, limit = goal.min_retention, None if axis.relative else goal.max_latency_ms
    shapes = [rule | {"xref": "paper", "x0": 0, "x1": 1, "y0": kept, "y1": kept}]
    shapes += [rule | {"yref": "paper", "y0": 0, "y1": 1, "x0": limit, "x1": limit}] * bool(limit)
    axes = f"median, {axis.unit} (bars: the rounds)", "retention (95% interval)"
    figure = _figure("Latency against retention", *axes, traces)
    figure["layout"]["xaxis"]["rangemode"] = "tozero"
    figure["layout"]["yaxis"]["tickformat"] = ".1~%"
    figure["layout"]["shapes"] = shapes
    return figure


def _retention_span(metrics: Measurements) -> list[float]:
    return [metrics.retention_low, metrics.retention or 0, metrics.retention_high]


def _bars(spans: Sequence[Sequence[float]], colour: str) -> Figure:
    above, below = [high - mid for _, mid, high in spans], [mid - low for low, mid, _ in spans]
    return {"array": above, "arrayminus": below, "color": colour, "thickness": 1, "width": 2}


def _distributions(results: Sequence[Result], folders: Mapping[str, Path], axis: _Axis) -> Figure:
    traces = []
    for result in reversed(results):
        file = folders[result.job] / "benchmark" / "samples.json"
        if file.exists():
            ms = np.concatenate(json.loads(file.read_bytes())["rounds_s"]) * 1e3
            parts = np.percentile(axis.place(result, ms), [1, 25, 50, 75, 99])[:, None].tolist()
            box = dict(zip(("lowerfence", "q1", "median", "q3", "upperfence"), parts, strict=True))
            style = {"type": "box", "orientation": "h", "marker": {"color": _colour(result)}}
            label = {"y": [_text(result.job)], "hoverinfo": "x", "showlegend": False}
            traces.append(box | style | label)
    title = "Latency of single calls" + (", the fastest jobs" if len(results) == _MOST_ROWS else "")
    return _by_job(_figure(title, f"{axis.unit} (p1, quartiles, p99)", "", traces), len(traces))


def _operators(results: Sequence[Result], folders: Mapping[str, Path], axis: _Axis) -> Figure:
    times: dict[str, dict[str, float]] = {}
    for result in reversed(results):
        with (folders[result.job] / "profiling" / "kinds.csv").open(encoding="utf-8") as file:
            for place, row in enumerate(csv.DictReader(file)):
                own = times.setdefault(_text(row["kind"]) if place < 4 else "others", {})
                job, ms = _text(result.job), axis.place(result, float(row["ms"]))
                own[job] = own.get(job, 0) + ms
    order = sorted(times.items(), key=lambda item: (item[0] == "others", -max(item[1].values())))
    traces = [
        {"type": "bar", "orientation": "h", "name": kind, "y": [*own], "x": [*own.values()]}
        | {"text": kind, "textposition": "inside", "textangle": 0, "showlegend": False}
        for kind, own in order
    ]
    figure = _figure("The top operators", f"{axis.unit}, under the profiler", "", traces)
    figure["layout"]["barmode"] = "stack"
    return _by_job(figure, len(results))


def _lines(
    title: str, x: str, y: str, series: Mapping[str, Sequence[tuple[Any, float]]], **style: Any
) -> Figure:
    traces = [
        {"name": _text(name), "x": [p[0] for p in points], "y": [p[1] for p in points], **style}
        | {"mode": "lines+markers", "marker": {"size": 5}, "showlegend": len(series) <= 12}
        for name, points in series.items()
    ]
    return _figure(title, x, y, traces)


def _by_job(figure: Figure, rows: int) -> Figure:
    figure["layout"]["yaxis"]["type"] = "category"
    figure["layout"]["xaxis"]["rangemode"] = "tozero"
    figure["layout"]["height"] = 90 + 30 * rows
    return figure


def _figure(title: str, x: str, y: str, traces: Sequence[Figure]) -> Figure:
    titles = {"xaxis": x, "yaxis": y}
    axes = {name: {"title": {"text": text}, "automargin": True} for name, text in titles.items()}
    return {"title": title, "data": traces, "layout": {"height": 380, **axes}}


def _colour(result: Result) -> str:
    return _GREEN if result.recommended else _BLUE if result.meets_goal else _ORANGE


def _text(text: str) -> str:
    """Escapes a label, since Plotly renders tags and links in it."""
    return escape(text, quote=False)
