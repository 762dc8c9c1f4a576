"""Sets two sweeps side by side, and finds the regressions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from infersweep.base import stats
from infersweep.errors import InputError
from infersweep.results.measurements import Measurements
from infersweep.results.records import Result, read_results, read_sweep

MAX_SLOWDOWN, MAX_LOSS = 0.08, 0.002
INCONCLUSIVE = "inconclusive"
_HIDDEN_SLOWDOWN = 1.8
"""If the noise could hide a slowdown by this factor, the comparison is inconclusive."""
_USUAL_DRIFT = 1.5


@dataclass(frozen=True)
class Change:
    old: Result | None
    new: Result | None
    verdict: str
    regressed: bool = False
    """Also true if the change could not be judged."""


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
    for place, old in enumerate(olds):
        if old.job in pairs:
            olds[place], pairs[old.job] = _like_rounds(old, pairs[old.job])
    before, after = read_sweep(old_folder).jobs, read_sweep(new_folder).jobs
    unfinished, changes = after.keys() - {new.job for new in news}, []
    unchanged = {
        old.job: _ratio(old, new)
        for old in olds
        if (new := pairs.get(old.job)) and old.timed and new.timed
        if _machine(old) == _machine(new) and before[old.job] and before[old.job] == after[new.job]
    }
    for old in olds:
        if new := pairs.get(old.job):
            drift = _drift(old, new, unchanged)
            problems = list(_problems(old, new, drift, max_slowdown, max_loss))
            words = problems or [_outcome(old, new, max_slowdown)]
            if old.status == new.status == "ok" and _machine(old) != _machine(new):
                words = [*words, "another machine, so timed against its baseline"]
            changes.append(Change(old, new, ", ".join(words), bool(problems)))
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

    A model or a data set is the same if its content is, else if its name is. If each sweep has one
    model, the two are paired in any case. Jobs that differ only in settings that results do not
    hold, such as `measure`, are paired by name.
    """
    is_only = all(len({r.cohort.model for r in side}) == 1 for side in (olds, news))
    is_only &= all(len({_content(r, "model") for r in side} - {None}) <= 1 for side in (olds, news))
    pairs, ambiguous = dict[str, Result](), set[str]()
    for by_model, by_data in product(range(3), repeat=2):
        groups: dict[object, tuple[list[Result], list[Result]]] = {}
        taken = pairs.keys(), {new.job for new in pairs.values()}
        for side, results in enumerate((olds, news)):
            for result in (r for r in results if r.job not in taken[side]):
                place = result.cohort.replace(cpu="", model="", dataset="")
                # Format 1 records no exporter, and its jobs pair with today's default.
                variant = (
                    result.variant.replace(exporter=result.variant.exporter or "torch"),
                    *sorted(result.options.items()),
                )
                model = _identities(result, "model", result.cohort.model)[by_model]
                data = _identities(result, "data", result.cohort.dataset)[by_data]
                key = None if is_only and by_model == 2 else model, data, place, variant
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


def _identities(result: Result, what: str, name: str) -> tuple[object, ...]:
    """Three ways to tell a model or a data set, from the strictest to the loosest."""
    return (_content(result, what), name), _content(result, what) or name, name


def _content(result: Result, what: str) -> object:
    return result.environment.get(what)


def _contents(result: Result) -> object:
    return _content(result, "model"), _content(result, "data")


def _like_rounds(old: Result, new: Result) -> tuple[Result, Result]:
    """Keeps only rounds in which both runs' cores were placed alike, if a hypervisor moved them."""

    def near(result: Result, handover: float) -> Result:
        rounds = zip(result.round_medians_ms, result.round_handovers_us, strict=False)
        kept = [(ms, us) for ms, us in rounds if stats.same_placement(us, handover)]
        if len(kept) == len(result.round_medians_ms):
            return result
        times, handovers = [ms for ms, _ in kept], [us for _, us in kept]
        metrics = result.metrics | Measurements(latency_p50_ms=median(times or [0]))
        return result.replace(round_medians_ms=times, round_handovers_us=handovers, metrics=metrics)

    def fewest(pair: tuple[Result, Result]) -> int:
        return min(len(result.round_medians_ms) for result in pair)

    placements = old.round_handovers_us if _machine(old) == _machine(new) else ()
    best = max(((near(old, us), near(new, us)) for us in placements), key=fewest, default=None)
    return best if best and fewest(best) >= 2 else (old, new)


def _drift(old: Result, new: Result, unchanged: Mapping[str, float]) -> tuple[float, float]:
    """The least and the most by which the machine itself may have become slower.

    `unchanged` holds the slowdowns of jobs whose model, settings, code and libraries are the
    same in both sweeps. Only the machine can have caused those.
    """
    if _machine(old) != _machine(new):
        return 1, 1
    before, after = (median([*filter(None, r.round_handovers_us)] or [0]) for r in (old, new))
    has_moved = before and after and not stats.same_placement(before, after)
    least, most = sorted([1, after / before if has_moved else 1])
    if others := [ratio for job, ratio in unchanged.items() if job != old.job]:
        seen = min(max(median(others), min(least, 1 / _USUAL_DRIFT)), max(most, _USUAL_DRIFT))
        return seen if old.job in unchanged else min(1, seen), max(1, seen)
    return most if old.job in unchanged else least, most


def _problems(
    old: Result, new: Result, drift: tuple[float, float], max_slowdown: float, max_loss: float
) -> Iterator[str]:
    if old.status != "ok":
        return
    if new.status != "ok":
        yield f"stopped working ({new.status}): {new.reason}"
        return
    ratio, (low, high) = _ratio(old, new), _ratio_bounds(old, new)
    # No allowance for drift explains a doubling away.
    worst = max(ratio, max(ratio, high) / drift[0])
    if _machine(old) != _machine(new) and not (old.timed and new.timed):
        yield f"{INCONCLUSIVE}: another machine, and no baseline beside it"
    elif ratio / drift[1] > 1 + max_slowdown and low / drift[1] > 1:
        yield "slower"
    elif worst > max(_HIDDEN_SLOWDOWN, 1 + max_slowdown):
        yield f"{INCONCLUSIVE}: it may be {worst:.1f}x as slow; run again, with more measure.rounds"
    if old.scoring and _content(old, "data") != _content(new, "data"):
        yield f"{INCONCLUSIVE}: scored on other examples"
    elif old.scoring:
        before, after = old.metrics.model_dump(), new.metrics.model_dump()
        for name in dict.fromkeys([old.scoring.metric, new.scoring.weakest if new.scoring else ""]):
            if name in before and after.get(name, 0) < before[name] - abs(before[name]) * max_loss:
                yield f"lost {name}"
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


def _ratio(old: Result, new: Result) -> float:
    before, after = (r.metrics.latency_p50_ms / _unit(r, old, new) for r in (old, new))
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
        old, new = (side and side.metrics.latency_p50_ms for side in sides)
        scores = (_main_score(side) if side else None for side in sides)
        ratio = _ratio(change.old, change.new) if change.old and change.new and old and new else 0
        row = [_text(next(side.job for side in sides[::-1] if side))]
        row += [f"{ms:.4g}" if ms else "" for ms in (old, new)]
        row += [f"{ratio - 1:+.1%}" if ratio else ""]
        row += ["" if score is None else f"{score:.4f}" for score in scores]
        verdict = _text(change.verdict)
        rows.append([*row, f"**{verdict}**" if change.regressed else verdict])
    unjudged = sum(change.verdict.startswith(INCONCLUSIVE) for change in changes)
    count = sum(change.regressed for change in changes) - unjudged
    summary = f"{count or 'No'} regression{'' if count == 1 else 's'}"
    summary += f", and {unjudged} {INCONCLUSIVE}." if unjudged else "."
    return "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", summary])


def _main_score(result: Result) -> float | None:
    return result.metrics.model_dump().get(result.scoring.metric) if result.scoring else None


def _text(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]]|\b_|_\b)", r"\\\1", " ".join(text.split()))
