"""What a node does with a ticket."""

import errno
import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from infersweep.base.hardware import locked
from infersweep.base.progress import Progress
from infersweep.errors import InputError
from infersweep.plan.catalog import Inputs
from infersweep.plan.expansion import Order
from infersweep.plan.jobs import job_for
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


@dataclass(frozen=True)
class Ticket:
    order: Order
    baseline: Order
    sources: str
    """The hash of the model and data that the sweep planned with."""
    working_folder: Path
    sign: Path
    """A file that is there while the sweep still wants the job."""

    def __call__(self, _: object) -> None:
        """A launcher calls it with a config, which it does not need."""
        host, output_dir = socket.gethostname(), self.order.manifest.output_dir
        try:
            if not (output_dir / "sweep.json").exists():
                raise InputError(f"It does not see {output_dir}. Choose a shared output_dir.")
            with having_node():
                if self.sign.exists():
                    self._run(output_dir / self.order.name, host)
        except (InputError, OSError) as error:
            raise InputError(f"On {host}: {error}") from None

    def _run(self, folder: Path, host: str) -> None:
        with locked(folder):  # a node of an interrupted run may still be at it
            if is_timed(folder):
                return
            shutil.rmtree(folder / OWN_BASELINE, ignore_errors=True)
            if self.working_folder.is_dir():  # a manifest's paths may be relative
                os.chdir(self.working_folder)
            inputs, places = Inputs(), [(self.order, folder)]
            if self.order.name != self.baseline.name:
                places.insert(0, (self.baseline, folder / OWN_BASELINE))
            jobs = [replace(job_for(order, inputs, place), host=host) for order, place in places]
            if jobs[-1].sources != self.sources:
                raise InputError(
                    "The model or the data is not what the sweep planned with. Keep them on a "
                    "shared disk, and pin a Hub model with model.revision."
                )
            with Progress() as progress, Workers() as workers:
                run(jobs, workers, progress, nullcontext())
