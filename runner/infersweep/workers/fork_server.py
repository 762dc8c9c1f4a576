"""A worker's long-lived process. It imports each library once, and forks for every call."""

import gc
import os
import pkgutil
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from infersweep.serving.host import hiding
from infersweep.workers.allocator import with_quick_memory
from infersweep.workers.isolation import describe, isolated
from infersweep.workers.pool import Call


def serve(control: socket.socket) -> None:
    _die_with(control.fileno())
    gc.disable()  # imports make millions of objects and no garbage; collecting would slow them
    while channels := socket.recv_fds(control, 1, 1)[1]:
        os.set_inheritable(channels[0], False)
        with Connection(channels[0]) as parent, suppress(EOFError, ConnectionError):
            try:
                work = _receive(parent)
            except ImportError as error:
                parent.send(("done", ImportError(str(describe(error)))))
            except Exception as error:
                parent.send(("done", describe(error)))
            else:
                if not os.fork():
                    control.close()
                    _supervise(work, parent)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _receive(parent: Connection) -> Callable[[], object]:
    _redirect_output(parent.recv())
    call: Call[object] = parent.recv()
    print(f"--- {call.function}", flush=True)
    for module, without in call.imports:
        with hiding(without) if without else nullcontext():
            pkgutil.resolve_name(module)
    work = partial(pkgutil.resolve_name(call.function), **call.arguments)
    return work if call.measures else partial(with_quick_memory, work)


def _supervise(work: Callable[[], object], parent: Connection) -> None:
    """Leads a process group of its own, so that one call can be ended with all it started."""
    os.setpgid(0, 0)
    try:
        _die_with(parent.fileno())
        gc.freeze()
        gc.enable()
        try:
            outcome = isolated(work, on_progress=lambda *news: parent.send(("progress", news)))
        except Exception as error:
            outcome = describe(error)
        parent.send(("done", outcome))
    finally:
        os.killpg(0, signal.SIGKILL)


def _die_with(descriptor: int) -> None:
    """A socket hangs up however the parent ends, so no worker outlives even a kill -9."""

    def wait() -> None:
        poll = select.poll()
        poll.register(descriptor, select.POLLRDHUP)
        poll.poll()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True).start()


def _redirect_output(log: Path) -> None:
    """Redirects the file descriptors, since native libraries bypass sys.stdout."""
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # the last log's disk may be full
                stream.flush()
            os.dup2(file.fileno(), stream.fileno())


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
