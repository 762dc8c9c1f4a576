"""Sets two sweeps side by side, and finds the regressions."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from infersweep import stats
from infersweep.errors import InputError
from infersweep.result import Result, read_results, read_sweep

MAX_SLOWDOWN, MAX_LOSS = 0.08, 0.002
INCONCLUSIVE = "inconclusive"
_HIDDEN_SLOWDOWN = 1.8
"""Rounds so noisy that they could hide a job that is this much slower prove nothing."""


@dataclass(frozen=True)
class Change:
    old: Result | None
    new: Result | None
    verdict: str
    regressed: bool = False
    """Or could not be judged."""


def compare(
    old_folder: Path,
    new_folder: Path,
    max_slowdown: float = MAX_SLOWDOWN,
    max_loss: float = MAX_LOSS,
) -> list[Change]:
    olds, news = read_results(old_folder), read_results(new_folder)
    pairs, ambiguous = _pairs(olds, news)
    if not (pairs or ambiguous):
        raise InputError(
            f"{old_folder} and {new_folder} have no job in common: their models, shapes, threads, "
            "scopes, data or variants differ. Run both with the same overrides."
        )
    unfinished, changes = read_sweep(new_folder).jobs.keys() - {new.job for new in news}, []
    for old in olds:
        if new := pairs.get(old.job):
            problems = list(_problems(old, new, max_slowdown, max_loss))
            words = problems or [_outcome(old, new, max_slowdown)]
            changes.append(
                Change(old, new, ", ".join([*words, *_remarks(old, new)]), bool(problems))
            )
        elif old.job in ambiguous:
            verdict = f"{INCONCLUSIVE}: several jobs fit it; give each model its own model.name"
            changes.append(Change(old, None, verdict, True))
        elif old.job in unfinished:
            changes.append(Change(old, None, "did not finish", old.status == "ok"))
        else:
            changes.append(Change(old, None, "not in the new sweep"))
    paired = {new.job for new in pairs.values()}
    return changes + [Change(None, new, "new") for new in news if new.job not in paired]


def _pairs(olds: Sequence[Result], news: Sequence[Result]) -> tuple[dict[str, Result], set[str]]:
    """The new job for each old one, and the old ones that several fit equally well.

    A model or a data set is the same if its content is, else if its name is. A sweep's only model
    may change both. Settings that results do not hold, such as `measure`, show in a job's name.
    """
    is_only = all(len({r.cohort.model for r in side}) == 1 for side in (olds, news))
    is_only &= all(len({_content(r, "model") for r in side} - {None}) <= 1 for side in (olds, news))
    models: list[Callable[[Result], object]] = [
        lambda r: (_content(r, "model"), r.cohort.model),
        lambda r: _content(r, "model") or r.cohort.model,
        lambda r: None if is_only else r.cohort.model,
    ]
    data: list[Callable[[Result], object]] = [
        lambda r: (_content(r, "data"), r.cohort.dataset),
        lambda r: _content(r, "data") or r.cohort.dataset,
        lambda r: r.cohort.dataset,
    ]
    pairs, ambiguous = dict[str, Result](), set[str]()
    for model, examples in ((one, other) for one in models for other in data):
        groups: dict[object, tuple[list[Result], list[Result]]] = {}
        taken = pairs.keys(), {new.job for new in pairs.values()}
        for side, results in enumerate((olds, news)):
            for result in (r for r in results if r.job not in taken[side]):
                place = result.cohort.replace(cpu="", model="", dataset="")
                variant = result.variant, *sorted(result.options.items())
                key = model(result), examples(result), place, variant
                groups.setdefault(key, ([], []))[side].append(result)
        for own, others in groups.values():
            by_name = {new.job: new for new in others}
            is_one_thing = all(len({_contents(r) for r in side}) == 1 for side in (own, others))
            for old in own if others else ():
                if len(own) == len(others) == 1:
                    pairs[old.job] = others[0]
                elif is_one_thing and old.job in by_name:
                    pairs[old.job] = by_name[old.job]
                elif not is_one_thing or by_name.keys() - {one.job for one in own}:
                    ambiguous.add(old.job)
    return pairs, ambiguous - pairs.keys()


def _content(result: Result, what: str) -> object:
    return result.environment.get(what)


def _contents(result: Result) -> object:
    return _content(result, "model"), _content(result, "data")


def _problems(old: Result, new: Result, max_slowdown: float, max_loss: float) -> Iterator[str]:
    if old.status != "ok":
        return
    if new.status != "ok":
        yield f"stopped working ({new.status}): {new.reason}"
        return
    ratio, (low, high) = _ratio(old, new), _ratio_bounds(old, new)
    if _machine(old) != _machine(new) and not (old.timed and new.timed):
        yield f"{INCONCLUSIVE}: another machine, and no baseline beside it"
    elif ratio > 1 + max_slowdown and low > 1:
        yield "slower"
    elif max(ratio, high) > max(_HIDDEN_SLOWDOWN, 1 + max_slowdown):
        yield f"{INCONCLUSIVE}: it may be {max(ratio, high):.1f}x as slow; raise measure.rounds"
    lost = []
    if old.scoring and _content(old, "data") != _content(new, "data"):
        yield f"{INCONCLUSIVE}: scored on other examples"
    elif old.scoring:
        kept = dict.fromkeys([old.scoring.metric, new.scoring.weakest if new.scoring else ""])
        lost = [
            f"lost {metric}"
            for metric in kept
            if metric in old.metrics
            and new.metrics.get(metric, 0)
            < old.metrics[metric] - abs(old.metrics[metric]) * max_loss
        ]
    yield from lost
    if old.meets_goal and not new.meets_goal:
        yield f"now misses its goal{': ' * bool(new.reason)}{new.reason}"


def _outcome(old: Result, new: Result, max_slowdown: float) -> str:
    if old.status != "ok":
        return "works now" if new.status == "ok" else f"still {new.status}"
    ratio = _ratio(old, new)
    if ratio > 1 + max_slowdown:
        return "within the noise"
    is_faster = ratio < 1 / (1 + max_slowdown) and _ratio_bounds(old, new)[1] < 1
    return "faster" if is_faster else "same"


def _remarks(old: Result, new: Result) -> Iterator[str]:
    if old.status == new.status == "ok" and _machine(old) != _machine(new):
        yield "another machine, so timed against its baseline"


def _ratio(old: Result, new: Result) -> float:
    before, after = (r.metrics["latency_p50_ms"] / _unit(r, old, new) for r in (old, new))
    return after / before


def _ratio_bounds(old: Result, new: Result) -> tuple[float, float]:
    before, after = ([ms / _unit(r, old, new) for ms in r.round_medians_ms] for r in (old, new))
    return stats.unpaired_ratio(after, before)


def _unit(result: Result, old: Result, new: Result) -> float:
    """On another machine, times count as shares of the baseline's."""
    return 1 if _machine(old) == _machine(new) else result.baseline_ms


def _machine(result: Result) -> tuple[str, str]:
    return result.cohort.cpu, result.host


def markdown(changes: Sequence[Change]) -> str:
    rows = [["Job", "Old, ms", "New, ms", "Change", "Old score", "New score", "Verdict"]]
    rows.append(["---", *["--:"] * 5, "---"])
    for change in changes:
        sides = change.old, change.new
        old, new = (side and side.metrics.get("latency_p50_ms") for side in sides)
        scores = (side and side.scoring and side.metrics.get(side.scoring.metric) for side in sides)
        ratio = _ratio(change.old, change.new) if change.old and change.new and old and new else 0
        rows.append(
            [
                _text(next(side.job for side in sides[::-1] if side)),
                *(f"{ms:.4g}" if ms else "" for ms in (old, new)),
                f"{ratio - 1:+.1%}" if ratio else "",
                *(f"{score:.4f}" if isinstance(score, float) else "" for score in scores),
                f"**{_text(change.verdict)}**" if change.regressed else _text(change.verdict),
            ]
        )
    unjudged = sum(change.verdict.startswith(INCONCLUSIVE) for change in changes)
    count = sum(change.regressed for change in changes) - unjudged
    summary = f"{count or 'No'} regression{'' if count == 1 else 's'}"
    summary += f", and {unjudged} {INCONCLUSIVE}." if unjudged else "."
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", summary])


def _text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]]|\b_|_\b)", r"\\\1", " ".join(text.split()))
