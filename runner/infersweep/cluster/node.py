"""What a node does with a ticket."""

import os
import shutil
import socket
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from infersweep.errors import InfersweepError, InputError
from infersweep.inputs import Inputs
from infersweep.machine import locked
from infersweep.manifest import Record
from infersweep.orders import Order
from infersweep.plan import job_for
from infersweep.progress import Progress
from infersweep.run import run
from infersweep.workers import Workers

OWN_BASELINE = "baseline"
"""In a job's folder, until the sweep collects it."""
_TURN = Path("/tmp/infersweep-node-lock")


class Ticket(Record):
    """A file in the launch's folder. Its JSON holds no password."""

    order: Order
    baseline: Order
    working_folder: Path
    host: str = ""
    """The node that has taken it up."""
    done: bool = False
    error: str = ""

    @property
    def folder(self) -> Path:
        return self.order.manifest.output_dir / self.order.name

    def save(self, path: Path) -> None:
        path.with_suffix(".draft").write_text(self.model_dump_json(), encoding="utf-8")
        path.with_suffix(".draft").replace(path)


def read_ticket(path: Path) -> Ticket:
    return Ticket.model_validate_json(path.read_bytes())


def serve(tickets: Path, config: DictConfig) -> None:
    """A launcher may hand out a ticket twice, or after its sweep has stopped."""
    host, path = socket.gethostname(), tickets / f"{config.ticket}.json"
    if not tickets.parent.exists():
        raise InputError(f"{host} does not see {tickets.parent}: output_dir must be shared.")
    with (
        suppress(FileNotFoundError),
        locked(_TURN, across_machines=False),
        locked(read_ticket(path).folder),
    ):
        if not (ticket := read_ticket(path).replace(host=host)).done:
            ticket.save(path)
            ticket.replace(done=True, error=_run(ticket)).save(path)


def _run(ticket: Ticket) -> str:
    """Says why it left no result, if it left none."""
    places = {ticket.baseline.name: (ticket.baseline, ticket.folder / OWN_BASELINE)}
    places[ticket.order.name] = ticket.order, ticket.folder
    try:
        shutil.rmtree(ticket.folder / OWN_BASELINE, ignore_errors=True)
        if ticket.working_folder.is_dir():  # a manifest's paths may be relative
            os.chdir(ticket.working_folder)
        inputs = Inputs()
        jobs = [job_for(order, inputs, folder) for order, folder in places.values()]
        with Progress() as progress, Workers() as workers:
            run([replace(job, host=ticket.host) for job in jobs], workers, progress, nullcontext())
    except (InfersweepError, OSError) as error:
        return str(error)
    return ""
