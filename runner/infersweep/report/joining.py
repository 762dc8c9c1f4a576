"""Reads sweeps' folders into verdicts, joining the cohorts that are comparable."""

from collections.abc import Sequence
from pathlib import Path

from infersweep.results.records import read_results
from infersweep.results.verdict import Verdict, judge


def join(sweeps: Sequence[Path]) -> tuple[list[Verdict], dict[str, Path]]:
    """Also gives each job's folder. With several sweeps, a job's name starts with its sweep's."""
    sweeps = list({sweep.resolve(): sweep for sweep in sweeps}.values())
    names = [sweep.resolve().name for sweep in sweeps]
    joined, folders, first_baselines = [], {}, dict[object, str]()
    for name, sweep in zip(names, sweeps, strict=True):
        prefix = "" if len(sweeps) == 1 else f"{name if names.count(name) == 1 else sweep}/"
        results = {result.job: result for result in read_results(sweep)}
        met = dict[object, str]()
        for result in results.values():
            baseline, facts = results.get(result.baseline, result), result.environment
            kind = (
                result.cohort,
                result.goal,
                baseline.variant.replace(exporter=""),
                *map(facts.get, ("model", "data")),
            )
            key = kind, tuple(facts.get("instruction_sets", ()))
            own = prefix + result.baseline
            # Cohorts of one sweep stay apart, whichever setting separated them.
            is_first = met.setdefault(key, own) == own
            shared = first_baselines.setdefault(key, own) if is_first else own
            joined.append(result.replace(job=prefix + result.job, baseline=shared))
            folders[prefix + result.job] = sweep / result.job
    return judge(joined), folders
