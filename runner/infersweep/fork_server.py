"""The process behind a worker name. It pays for imports once, and forks afresh for each call."""

import os
import pkgutil
import select
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from infersweep.errors import JobError
from infersweep.isolation import describe, isolated
from infersweep.workers import Imported


def serve(parent: Connection) -> None:
    threading.Thread(target=_die_with, args=[parent], daemon=True).start()
    while True:
        _redirect_output(parent.recv())
        outcome: object
        try:
            name, arguments = parent.recv()
            print(f"--- {name}", flush=True)
            for key, value in arguments.items():
                if isinstance(value, Imported):
                    arguments[key] = pkgutil.resolve_name(value.name)
            work = partial(pkgutil.resolve_name(name), **arguments)
            outcome = isolated(work, on_progress=lambda *news: parent.send(("progress", news)))
        except ImportError as error:
            outcome = ImportError(str(describe(error)))
        except Exception as error:
            outcome = error if isinstance(error, JobError) else describe(error)
        parent.send(("done", outcome))


def _die_with(parent: Connection) -> None:
    """The socket hangs up however the parent ends, so no worker outlives even a kill -9."""
    poll = select.poll()
    poll.register(parent, select.POLLRDHUP)
    poll.poll()
    os.killpg(0, signal.SIGKILL)


def _redirect_output(log: Path) -> None:
    """At the descriptors, since native libraries write past sys.stdout."""
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
