"""Runs one job on a cluster's node."""

import errno
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from infersweep.base.files import locked
from infersweep.base.progress import Progress
from infersweep.errors import InputError
from infersweep.plan.catalog import Catalog
from infersweep.plan.jobs import Job, with_threads
from infersweep.results.records import is_timed
from infersweep.run.runner import run
from infersweep.workers.pool import Workers

OWN_BASELINE = "baseline"
"""In a job's folder, until the sweep collects it."""
_NODE = "\0infersweep-node"  # an abstract socket, since Slurm may give each job a /tmp of its own


@contextmanager
def having_node() -> Iterator[None]:
    """Waits until no other job of any sweep runs on this node."""
    with socket.socket(socket.AF_UNIX) as claim:
        for waited in count():
            try:
                claim.bind(_NODE)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if waited % 150 == 10:
                    print("Waiting for another job on this node.", file=sys.stderr, flush=True)
                time.sleep(0.1)
        yield


def run_on_node(
    job: Job, baseline: Job, sources: str, working_folder: Path, wanted_file: Path, _config: object
) -> None:
    """`sources` is the hash of the model and data that the sweep planned with.

    The sweep removes `wanted_file` when it stops, so that jobs which are still queued do nothing.
    """
    host, output_dir = socket.gethostname(), job.manifest.output_dir
    try:
        if not (output_dir / "sweep.json").exists():
            raise InputError(f"It does not see {output_dir}. Choose a shared output_dir.")
        with having_node():
            if wanted_file.exists():
                if working_folder.is_dir():  # a manifest's paths may be relative
                    os.chdir(working_folder)
                with locked(job.folder):  # a node of an interrupted run may still be at it
                    if not is_timed(job.folder):
                        _run(job, baseline, sources, host)
    except (InputError, OSError) as error:
        raise InputError(f"On {host}: {error}") from None


def _run(job: Job, baseline: Job, sources: str, host: str) -> None:
    shutil.rmtree(job.folder / OWN_BASELINE, ignore_errors=True)
    own = [replace(baseline, folder=job.folder / OWN_BASELINE)] * (job.name != baseline.name)
    here: dict[str, Any] = {"catalog": Catalog(), "elsewhere": False, "host": host}
    jobs = [replace(j, manifest=with_threads(j.manifest), **here).checked() for j in (*own, job)]
    if jobs[-1].sources != sources:
        raise InputError(
            "The model or the data is not what the sweep planned with. Keep them on a shared disk, "
            "and pin a Hub model with model.revision."
        )
    with Progress() as progress, Workers() as workers:
        run(jobs, workers, progress, nullcontext())
