"""Searches for the fastest int8 recipe that meets the goal, on the calibration examples alone."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory, mkdtemp
from time import monotonic

from infersweep.backend import Cpu, Source
from infersweep.base.files import write_table
from infersweep.bench.search import Estimate, Evaluator, feeds
from infersweep.cache import link_files
from infersweep.errors import JobError, UnsupportedError
from infersweep.manifest import Quantization
from infersweep.onnx_file import read_onnx
from infersweep.steps import Facts
from infersweep.workers.isolation import isolated, report_progress
from infersweep_onnx import MODEL
from infersweep_onnx.sensitivity import rank_layers
from infersweep_onnxruntime import quantize
from infersweep_onnxruntime.calibrate import OPERATORS
from infersweep_onnxruntime.recipes import SEARCH, is_static, preparation, quantizer_settings

LOG = "search.csv"
DEFAULT_BUDGET = 180
_LOSS_TARGET = 0.75  # share of the allowed loss to aim for; a near miss costs another candidate
_WORTH_A_TRY = 0.9  # a retry must keep under this share of a passing recipe's float layers
_NEAR = 1.25  # ratio to the fastest within which one short timing cannot rank candidates
# A later recipe must beat this time ratio to displace a simpler one, so noise does not decide.
_CLEARLY_FASTER = 0.93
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
    evaluator: Evaluator,
    source: Source,
    cpu: Cpu,
) -> Facts:
    with TemporaryDirectory(dir=out) as scratch:
        budget = settings.budget or DEFAULT_BUDGET
        trials = _Trials(model, calibration, budget, evaluator, source, cpu, Path(scratch))
        is_convolutional = trials.header.is_convolutional
        for recipe in SEARCH.candidates(settings, is_convolutional, cpu):
            # If no recipe meets the goal yet, one that rounds more coarsely will not either.
            is_coarser = not (
                recipe.fused or recipe.method or (is_convolutional and not is_static(recipe))
            )
            is_futile = is_coarser and not any(one.estimate.meets_goal for one in trials.tried)
            if not trials.tried or (trials.budget_used < 0.4 and not is_futile):
                trials.add(recipe)
        if not trials.tried:
            raise UnsupportedError("Nothing to quantize: no int8 recipe builds for this graph.")
        with suppress(JobError):  # on failure, earlier candidates remain; job.log says why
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


@dataclass
class _Trials:
    model: Path
    calibration: Path
    budget: float
    evaluator: Evaluator
    source: Source
    cpu: Cpu
    scratch: Path

    def __post_init__(self) -> None:
        self.start, self.header = monotonic(), read_onnx(self.model / MODEL)
        self.reference = self.evaluator.outputs(self.model, self.calibration)
        (self.float_seconds,) = self.evaluator.seconds([self.model], self.calibration)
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
        kind = quantize.static if is_static(settings) else quantize.dynamic
        recipe, saturates = quantizer_settings(settings, self.cpu), self.cpu.saturates_int8
        with suppress(JobError):  # a recipe that fails is skipped; job.log says why
            model = self._graph_for(settings)
            facts = isolated(partial(kind, folder, model=model, recipe=recipe, saturates=saturates))
            estimate = self.evaluator.estimate(folder, self.calibration, self.reference)
            (seconds,) = self.evaluator.seconds([folder], self.calibration)
            self.tried.append(_Candidate(settings, folder, facts, estimate, seconds))
            return self.tried[-1]
        return None

    def keep_layers_in_float(self) -> None:
        """Finds the fewest layers that the most accurate of the fast recipes must keep in float."""
        fastest = min(one.seconds for one in self.tried)
        near = (one for one in self.tried if one.seconds < _NEAR * fastest)
        start = max(near, key=lambda one: one.estimate.retention)
        if start.estimate.meets_goal or start.seconds > self.float_seconds or self.budget_used > 1:
            return
        model = self._graph_for(start.settings)
        operators: Sequence[str] = quantizer_settings(start.settings, self.cpu).operators
        if is_static(start.settings):
            operators = json.loads((model / OPERATORS).read_bytes())
        samples = list(islice(feeds(self.calibration, self.header.inputs), _MOST_TO_RANK_ON))
        totals = accumulate(next(iter(feed.values())).size for feed in samples)
        samples = samples[: max(4, sum(total < _VALUES_TO_RANK_ON for total in totals))]
        rank = partial(
            rank_layers,
            model,
            operators,
            samples,
            self.evaluator.task.drift,
            len(self.evaluator.target.cores),
        )
        errors = isolated(rank, on_progress=report_progress)
        error_left = [sum([*errors.values()][count:]) for count in range(len(errors))]
        others = [one.seconds for one in self.tried if one.estimate.meets_goal]
        to_beat = min([self.float_seconds, *others])
        last, count, too_few, enough = start, 0, 0, len(errors)
        while errors and self.budget_used < 1:
            # Layer errors add up, so the last candidate's loss shows how much error may remain.
            loss = max(1 - last.estimate.retention, 1e-9)
            allowed = error_left[count] * _LOSS_TARGET * (1 - self.evaluator.min_retention) / loss
            count = next(
                (n for n in range(too_few + 1, len(errors)) if error_left[n] <= allowed), enough
            )
            if count >= (enough if enough == len(errors) else enough * _WORTH_A_TRY):
                return
            float_layers = (*(start.settings.keep_float or ()), *sorted([*errors][:count]))
            if not (tried := self.add(start.settings.replace(keep_float=float_layers))):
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
        seconds = self.evaluator.seconds(folders, self.calibration, rounds=3)
        pairs = zip(close, seconds, strict=True)
        return next(one for one, taken in pairs if taken * _CLEARLY_FASTER <= min(seconds))

    def _graph_for(self, settings: Quantization) -> Path:
        """The graph, fused and calibrated as the recipe says. It is cached across recipes."""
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
