"""The step that tunes a model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path

from infersweep.backend import Cpu
from infersweep.base.files import locked
from infersweep.bench.search import Evaluator
from infersweep.cache import link_files
from infersweep.errors import JobError, listing
from infersweep.manifest import Tuning
from infersweep.serving.tensors import Shapes
from infersweep.steps import Facts
from infersweep.workers.isolation import report_progress
from infersweep_tvm.build import read_programs
from infersweep_tvm.codegen.assembly import assemble
from infersweep_tvm.kernels.base import Schedule
from infersweep_tvm.lowering.program import Launch, tunable
from infersweep_tvm.machine import Machine
from infersweep_tvm.session import WEIGHTS
from infersweep_tvm.target import Processor, processor_of, runnable_target
from infersweep_tvm.tuning.bench import KernelTimer
from infersweep_tvm.tuning.confirm import FINALISTS, Referee
from infersweep_tvm.tuning.records import (
    RECORDS,
    Trial,
    append_trial,
    surviving_trials,
    write_trials,
)
from infersweep_tvm.tuning.search import Search, Space


def tune(
    out: Path,
    *,
    untuned: Path,
    machine: Machine,
    settings: Tuning,
    given: Sequence[Trial],
    cpu: Cpu,
    evaluator: Evaluator,
    shapes: Sequence[Shapes],
    journal: Path,
    shown_at: Path,
    **gears: Path,
) -> Facts:
    """`journal` holds the trials shared by all searches that differ only in trial count."""
    os.sched_setaffinity(0, evaluator.target.cores)
    target = runnable_target(machine.mcpu, cpu)
    processor = processor_of(target, machine.threads)
    programs = read_programs(gears.values())
    referee = Referee(
        untuned,
        lambda folder, schedules: assemble(folder, programs, schedules, target, processor),
        [evaluator.task.samples(gear)[0] for gear in shapes],
        evaluator,
    )
    (profile,) = referee.kernel_seconds([untuned])
    launches = tunable(programs, processor)
    spaces = {name: _space(launch, processor, profile[name]) for name, launch in launches.items()}
    usable = [t for t in given if t.kernel in spaces and t.schedule in spaces[t.kernel].schedules]
    search = Search(spaces, settings)
    for trial in usable:
        if trial.machine == machine:
            search.learn(trial)

    bench = KernelTimer(target, processor, settings, (untuned / WEIGHTS).stat().st_size)
    write_trials(shown_at / RECORDS, given)
    untuned_seconds, ran = sum(profile.values()), list[Trial]()
    curve = [(0, (untuned_seconds - search.seconds_saved) * 1e3)]
    with locked(journal.parent):  # keeps cache pruning from deleting the journal
        for trial in islice(_trials(journal, search, bench, launches, machine), settings.trials):
            append_trial(shown_at / RECORDS, trial)
            search.learn(trial)
            ran.append(trial)
            report_progress("tuning", len(ran), settings.trials)
            curve.append((len(ran), (untuned_seconds - search.seconds_saved) * 1e3))
    write_trials(out / RECORDS, [*given, *ran])

    chosen = referee.select(_finalists([*usable, *ran], machine), out)
    speedup = 1.0
    if chosen:
        referee.assemble(out, chosen)
        measured = evaluator.speedup(out, untuned, referee.samples)
        chosen, speedup = (chosen, measured.value) if measured.low > 1 else ({}, 1)
    if not chosen:
        link_files(untuned, out)
    return Facts(
        metrics={
            "kernels_tuned": len({t.kernel for t in (*usable, *ran) if not t.error}),
            "kernels_applied": len(chosen),
            "tuning_trials_run": len(ran),
            "tuning_trials_failed": sum(bool(trial.error) for trial in ran),
            "tuning_speedup": speedup,
        },
        curves={"tuning_latency_ms": _improvement_points(curve)},
        notes=tuple(_notes(given, usable, machine, bool(chosen))),
        reports=(RECORDS,),
    )


def _space(launch: Launch, processor: Processor, seconds: float) -> Space:
    workload, kernel = launch.workload, launch.workload.kernel
    weights = 0 if launch.weights is None else launch.weights.size
    rows = workload.output // kernel.columns
    sizes = rows, kernel.columns, weights // kernel.columns, sum(workload.inputs), workload.output
    return Space(kernel.default(processor), kernel.alternatives(processor), seconds, sizes)


def _trials(
    journal: Path,
    search: Search,
    bench: KernelTimer,
    launches: Mapping[str, Launch],
    machine: Machine,
) -> Iterator[Trial]:
    """Yields the journal's earlier trials, then runs new ones."""
    earlier = surviving_trials(journal)
    write_trials(journal, earlier)
    yield from earlier
    while proposal := search.propose():
        name, schedule = proposal
        trial = Trial(kernel=name, schedule=schedule, machine=machine)
        try:
            seconds, default_seconds = bench.measure(launches[name], schedule)
            trial = trial.replace(seconds=seconds, default_seconds=default_seconds)
        except JobError as error:
            trial = trial.replace(error=str(error))
        append_trial(journal, trial)
        yield trial


def _finalists(trials: Sequence[Trial], machine: Machine) -> dict[str, list[Schedule]]:
    """Each kernel's fastest schedules. Trials from other machines only fill leftover places."""
    finalists: dict[str, list[Schedule]] = {}
    for trial in sorted(trials, key=lambda trial: (trial.machine != machine, trial.cost)):
        if trial.cost < 1 and len(ranked := finalists.setdefault(trial.kernel, [])) < FINALISTS:
            ranked.append(trial.schedule)
    return finalists


def _improvement_points(curve: list[tuple[int, float]]) -> list[tuple[int, float]]:
    falls = [after for before, after in pairwise(curve) if after[1] < before[1]]
    return list(dict.fromkeys([curve[0], *falls, curve[-1]]))


def _notes(
    given: Sequence[Trial], usable: Sequence[Trial], machine: Machine, applied: bool
) -> Iterator[str]:
    if others := {str(trial.machine) for trial in given if trial.machine != machine}:
        yield (
            "tuning.records holds trials from another CPU or thread count: "
            f"{listing(sorted(others))}. Only schedules that proved faster here are used."
        )
    if len(usable) < len(given):
        yield (
            f"{len(given) - len(usable)} of the {len(given)} trials in tuning.records fit no "
            "kernel of this model, shape and CPU."
        )
    if not applied:
        yield "A tuned job runs TVM's default schedules: no other was faster in the whole model."
