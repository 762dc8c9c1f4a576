"""Sets two sweeps side by side, and finds the regressions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from infersweep import stats
from infersweep.errors import InputError
from infersweep.result import Result, read_results, read_sweep

MAX_SLOWDOWN, MAX_LOSS = 0.08, 0.002


@dataclass(frozen=True)
class Change:
    old: Result | None
    new: Result | None
    verdict: str
    regressed: bool = False


def compare(
    old_folder: Path,
    new_folder: Path,
    max_slowdown: float = MAX_SLOWDOWN,
    max_loss: float = MAX_LOSS,
) -> list[Change]:
    olds, news = read_results(old_folder), read_results(new_folder)
    by_name = all(len({r.cohort.model for r in side}) > 1 for side in (olds, news))
    unmatched, changes = {new.job: new for new in news}, []

    def key(result: Result) -> object:
        """One model may have a new name, and a CI runner another CPU."""
        cohort = result.cohort.replace(cpu="", model=result.cohort.model if by_name else "")
        return cohort, result.variant, result.options

    unfinished = read_sweep(new_folder).jobs.keys() - unmatched.keys()
    for old in olds:
        alike = [new for new in unmatched.values() if key(new) == key(old)]
        if new := min(alike, key=lambda new: new.job != old.job, default=None):
            del unmatched[new.job]
            changes.append(Change(old, new, *_judged(old, new, max_slowdown, max_loss)))
        elif old.job in unfinished:
            changes.append(Change(old, None, "did not finish", old.status == "ok"))
        else:
            changes.append(Change(old, None, "not in the new sweep"))
    if len(unmatched) == len(news):
        raise InputError(
            f"{old_folder} and {new_folder} have no job in common: their shapes, threads, scopes, "
            "data or variants differ. Run both with the same overrides."
        )
    return changes + [Change(None, new, "new") for new in unmatched.values()]


def _judged(old: Result, new: Result, max_slowdown: float, max_loss: float) -> tuple[str, bool]:
    if old.status != "ok":
        return "works now" if new.status == "ok" else f"still {new.status}", False
    if new.status != "ok":
        return f"stopped working ({new.status}): {new.reason}", True
    problems, remarks = [], []
    (before, old_rounds), (after, new_rounds) = _time(old, new), _time(new, old)
    if stats.differ(old_rounds, new_rounds):
        if after > before * (1 + max_slowdown):
            problems.append("slower")
        elif before > after * (1 + max_slowdown):
            remarks.append("faster")
    if _machine(old) != _machine(new):
        remarks.append("another machine, so timed against its baseline")
    metric = old.scoring.metric if old.scoring else ""
    if metric in old.metrics and new.metrics.get(metric, 0) < old.metrics[metric] * (1 - max_loss):
        problems.append(f"lost {metric}")
    if old.environment.get("data") != new.environment.get("data"):
        remarks.append("other examples")
    return ", ".join(problems + remarks) or "same", bool(problems)


def _time(result: Result, other: Result) -> tuple[float, Sequence[float]]:
    """Its median and each round's. On another machine, they are shares of the baseline's."""
    unit = 1 if _machine(result) == _machine(other) else result.baseline_ms
    return result.metrics["latency_p50_ms"] / unit, [ms / unit for ms in result.round_medians_ms]


def _machine(result: Result) -> tuple[str, str]:
    return result.cohort.cpu, result.host


def markdown(changes: Sequence[Change]) -> str:
    rows = [["Job", "Old, ms", "New, ms", "Change", "Old score", "New score", "Verdict"]]
    rows.append(["---", *["--:"] * 5, "---"])
    for change in changes:
        sides = change.old, change.new
        old, new = (side and side.metrics.get("latency_p50_ms") for side in sides)
        scores = (side and side.scoring and side.metrics.get(side.scoring.metric) for side in sides)
        rows.append(
            [
                _text(next(side.job for side in sides[::-1] if side)),
                *(f"{ms:.4g}" if ms else "" for ms in (old, new)),
                _relative(*sides) if old and new else "",
                *(f"{score:.4f}" if isinstance(score, float) else "" for score in scores),
                f"**{_text(change.verdict)}**" if change.regressed else _text(change.verdict),
            ]
        )
    count = sum(change.regressed for change in changes)
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", f"{count or 'No'} regression{'' if count == 1 else 's'}."])


def _relative(old: Result | None, new: Result | None) -> str:
    return f"{_time(new, old)[0] / _time(old, new)[0] - 1:+.1%}" if old and new else ""


def _text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]]|\b_|_\b)", r"\\\1", " ".join(text.split()))
