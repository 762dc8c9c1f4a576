"""On a cluster each job has its own baseline. This keeps one for each kind of machine."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from infersweep.results.records import add_job, read_result, save_measured
from infersweep.run.cluster.node import OWN_BASELINE


def collect_baseline(job: Path) -> None:
    """Makes the job's baseline its cohort's, if that has none yet. Safe to repeat after a kill."""
    own, result = job / OWN_BASELINE, read_result(job)
    if not (result and (baseline := read_result(own))):
        return
    usual = baseline.job.partition("@")[0]
    for number in count(1):
        home = job.with_name(usual if number == 1 else f"{usual}@{number}")
        listed = read_result(home)
        is_taken = bool(listed and listed.timed)
        if not (listed and is_taken and baseline.timed) or listed.cohort == baseline.cohort:
            break
    if number > 1:
        add_job(job.parent, home.name)
    save_measured(job, result.replace(baseline=home.name))
    with suppress(FileNotFoundError):
        shutil.copy(own / "benchmark/samples.json", job / "benchmark/baseline_samples.json")
    if is_taken and baseline.timed:
        shutil.rmtree(own)
    elif not is_taken:  # else it stays in the job's folder, to show why it failed on that node
        save_measured(own, baseline.replace(job=home.name, baseline=home.name))
        shutil.rmtree(home, ignore_errors=True)
        own.rename(home)
