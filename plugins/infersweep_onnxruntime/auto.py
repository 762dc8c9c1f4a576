"""Searches for the fastest int8 recipe that meets the goal, on the calibration examples alone."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory, mkdtemp
from time import monotonic

from infersweep.base.hardware import Cpu
from infersweep.base.spreadsheet import write_table
from infersweep.bench.search import Estimate, Judge
from infersweep.cache import link_files
from infersweep.errors import JobError, UnsupportedError
from infersweep.manifest import Quantization
from infersweep.model.source import Source
from infersweep.onnx_file import read_onnx
from infersweep.plan.calibration import feeds
from infersweep.steps import Facts
from infersweep.workers.isolation import isolated, report_progress
from infersweep_onnx import MODEL
from infersweep_onnxruntime import quantize
from infersweep_onnxruntime.calibrate import OPERATORS
from infersweep_onnxruntime.recipes import preparation, recipe_for
from infersweep_onnxruntime.sensitivity import rank_layers
from infersweep_onnxruntime.session import OnnxRuntimeSession

LOG = "search.csv"
DEFAULT_BUDGET = 180
_AIM = 0.75  # of the loss that the goal allows: a near miss would cost another candidate
_WORTH_A_TRY = 0.9  # times the layers in float of a recipe that is good enough
_NEAR = 1.25  # times the fastest: one short timing cannot tell such candidates apart
_CLEARLY_FASTER = 0.93  # else the earlier, plainer recipe stays, and noise does not pick
_VALUES_TO_RANK_ON, _MOST_TO_RANK_ON = 800, 32


@dataclass(frozen=True)
class _Candidate:
    settings: Quantization
    folder: Path
    facts: Facts
    estimate: Estimate
    seconds: float


def search(
    out: Path,
    *,
    model: Path,
    calibration: Path,
    settings: Quantization,
    judge: Judge,
    source: Source,
    cpu: Cpu,
) -> Facts:
    with TemporaryDirectory(dir=out) as scratch:
        budget = settings.budget or DEFAULT_BUDGET
        trials = _Trials(model, calibration, budget, judge, source, cpu, Path(scratch))
        is_convolutional = trials.header.is_convolutional
        for recipe in _whole_recipes(settings, is_convolutional, cpu):
            # Those that round more coarsely than the first cannot mend its miss.
            is_coarser = not (
                recipe.fused or recipe.method or (is_convolutional and not recipe.calibrated)
            )
            is_futile = is_coarser and not any(one.estimate.meets_goal for one in trials.tried)
            if not trials.tried or (trials.budget_used < 0.4 and not is_futile):
                trials.add(recipe)
        if not trials.tried:
            raise UnsupportedError("Nothing to quantize: no int8 recipe builds for this graph.")
        with suppress(JobError):  # the whole recipes still stand; job.log says why
            trials.keep_layers_in_float()
        winner = trials.winner()
        link_files(winner.folder, out)
    write_table(out / LOG, [_row(one, trials.float_seconds, one is winner) for one in trials.tried])
    found = f"{_describe(winner.settings)}, estimated to keep {winner.estimate.retention:.2%}"
    if not winner.estimate.meets_goal:
        note = f"auto found no recipe that meets the goal. The nearest miss is {found}."
    elif winner.seconds > trials.float_seconds:
        note = f"auto found no int8 recipe that is faster than fp32. The nearest is {found}."
    else:
        note = f"auto chose {found}. Its winner.yaml rebuilds it."
    return winner.facts.replace(
        metrics={"auto_candidates": len(trials.tried), "auto_retention": winner.estimate.retention},
        notes=(note,),
        chosen={"quantization": winner.settings.model_dump(mode="json")},
        reports=(LOG,),
    )


def _whole_recipes(given: Quantization, is_convolutional: bool, cpu: Cpu) -> Iterator[Quantization]:
    """The likeliest first. A field that the user set is not searched."""
    dynamic: dict[str, object] = {"name": "dynamic_int8"}
    static: dict[str, object] = {"name": "static_int8"}
    if is_convolutional:
        options = [static, static | {"method": "percentile"}, dynamic]
    else:
        options = [dynamic, dynamic | {"fused": True}, static]
    options.append(options[0] | {"per_channel": False})
    if cpu.saturates_int8:  # with VNNI, full range is as fast, and never worse
        options.append(options[-1] | {"reduce_range": False})
    fixed = given.model_dump(exclude={"name", "budget"}, exclude_none=True)
    yield from dict.fromkeys(Quantization.model_validate(option | fixed) for option in options)


@dataclass
class _Trials:
    model: Path
    calibration: Path
    budget: float
    judge: Judge
    source: Source
    cpu: Cpu
    scratch: Path

    def __post_init__(self) -> None:
        self.start, self.header = monotonic(), read_onnx(self.model / MODEL)
        self.reference = self.judge.outputs(OnnxRuntimeSession, self.model, self.calibration)
        (self.float_seconds,) = self.judge.seconds(
            OnnxRuntimeSession, [self.model], self.calibration
        )
        self.tried: list[_Candidate] = []
        self._graphs: dict[str, Path] = {}

    @property
    def budget_used(self) -> float:
        return (monotonic() - self.start) / self.budget

    def add(self, settings: Quantization) -> _Candidate | None:
        report_progress(
            f"trying {_describe(settings)}", int(monotonic() - self.start), int(self.budget)
        )
        folder = Path(mkdtemp(dir=self.scratch))
        kind = quantize.static if settings.calibrated else quantize.dynamic
        recipe, saturates = recipe_for(settings, self.cpu), self.cpu.saturates_int8
        with suppress(JobError):  # a recipe that fails is no candidate; job.log says why
            model = self._graph_for(settings)
            facts = isolated(partial(kind, folder, model=model, recipe=recipe, saturates=saturates))
            estimate = self.judge.estimate(
                OnnxRuntimeSession, folder, self.calibration, self.reference
            )
            (seconds,) = self.judge.seconds(OnnxRuntimeSession, [folder], self.calibration)
            self.tried.append(_Candidate(settings, folder, facts, estimate, seconds))
            return self.tried[-1]
        return None

    def keep_layers_in_float(self) -> None:
        """Takes the most exact of the fastest recipes, and finds how few layers it must spare."""
        fastest = min(one.seconds for one in self.tried)
        near = (one for one in self.tried if one.seconds < _NEAR * fastest)
        start = max(near, key=lambda one: one.estimate.retention)
        if start.estimate.meets_goal or start.seconds > self.float_seconds or self.budget_used > 1:
            return
        model = self._graph_for(start.settings)
        operators: Sequence[str] = recipe_for(start.settings, self.cpu).operators
        if start.settings.calibrated:
            operators = json.loads((model / OPERATORS).read_bytes())
        some = list(islice(feeds(self.calibration, self.header.inputs), _MOST_TO_RANK_ON))
        totals = accumulate(next(iter(feed.values())).size for feed in some)
        some = some[: max(4, sum(total < _VALUES_TO_RANK_ON for total in totals))]
        rank = partial(
            rank_layers, model, operators, some, self.judge.task.drift, len(self.judge.cores)
        )
        harm = isolated(rank, on_progress=report_progress)
        left = [sum([*harm.values()][count:]) for count in range(len(harm))]
        others = [one.seconds for one in self.tried if one.estimate.meets_goal]
        to_beat = min([self.float_seconds, *others])
        last, count, too_few, enough = start, 0, 0, len(harm)
        while harm and self.budget_used < 1:
            # Harms add up, so the last candidate's loss tells how much harm may be left.
            loss = max(1 - last.estimate.retention, 1e-9)
            room = left[count] * _AIM * (1 - self.judge.min_retention) / loss
            count = next((n for n in range(too_few + 1, len(harm)) if left[n] <= room), enough)
            if count >= (enough if enough == len(harm) else enough * _WORTH_A_TRY):
                return
            spared = (*(start.settings.keep_float or ()), *sorted([*harm][:count]))
            if not (tried := self.add(start.settings.replace(keep_float=spared))):
                return
            if not tried.estimate.meets_goal and tried.seconds > to_beat:
                return
            last = tried
            too_few, enough = (too_few, count) if tried.estimate.meets_goal else (count, enough)

    def winner(self) -> _Candidate:
        good = [one for one in self.tried if one.estimate.meets_goal]
        useful = [one for one in self.tried if one.seconds < self.float_seconds]
        if useful and not any(one.estimate.meets_goal for one in useful):
            return max(useful, key=lambda one: one.estimate.retention)
        if not good:
            return max(self.tried, key=lambda one: one.estimate.retention)
        close = [one for one in good if one.seconds < _NEAR * min(one.seconds for one in good)]
        if len(close) == 1:
            return close[0]
        folders = [one.folder for one in close]
        seconds = self.judge.seconds(OnnxRuntimeSession, folders, self.calibration, rounds=3)
        pairs = zip(close, seconds, strict=True)
        return next(one for one, own in pairs if own * _CLEARLY_FASTER <= min(seconds))

    def _graph_for(self, settings: Quantization) -> Path:
        """Fused and calibrated as the recipe says. Recipes share these."""
        model = self.model
        for name, arguments in preparation(settings, self.calibration, self.source, self.cpu):
            if (key := repr((name, model, arguments))) not in self._graphs:
                folder = Path(mkdtemp(dir=self.scratch))
                step = partial(
                    resolve_name(f"{__package__}.{name}"), folder, model=model, **arguments
                )
                isolated(step, on_progress=report_progress)
                self._graphs[key] = folder
            model = self._graphs[key]
        return model


def _describe(settings: Quantization) -> str:
    fields = settings.model_dump(exclude={"name", "keep_float"}, exclude_none=True)
    words = [f"{key}={str(value).lower()}" for key, value in fields.items()]
    words += [f"{len(settings.keep_float)} layers in float"] if settings.keep_float else []
    return " with ".join(filter(None, [settings.name, ", ".join(words)]))


def _row(candidate: _Candidate, float_seconds: float, chosen: bool) -> dict[str, object]:
    return {
        "recipe": _describe(candidate.settings),
        "speedup_over_fp32": round(float_seconds / candidate.seconds, 3),
        "estimated_retention": round(candidate.estimate.retention, 5),
        "examples": candidate.estimate.examples,
        "meets_goal": candidate.estimate.meets_goal,
        "chosen": chosen,
    }
