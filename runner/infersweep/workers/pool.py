"""The parent's side of the fork servers: a crash, hang or leak in a worker costs one call."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from infersweep.base.hardware import using_machine
from infersweep.base.turns import OnWait
from infersweep.errors import JobError, TimedOutError

QUIET_LIBRARIES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    # Idle pools of these two would compete with the runtime that is being timed.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_SECONDS_TO_DIE, _SECONDS_TO_IMPORT = 5, 600

OnProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Imported:
    """An argument that the fork server imports, so that the parent need not."""

    name: str
    """`module:name`"""
    without: str = ""
    """A slow, optional module that this import must not bring in."""
    keywords: Mapping[str, Any] = field(default_factory=dict)
    """Given to it whenever it is called."""


@dataclass(frozen=True)
class Call:
    worker: str
    function: str
    arguments: Mapping[str, Any]
    alone: bool = False
    """Nothing else of ours may run meanwhile."""
    endless: bool = False
    """The job's time limit does not apply."""
    measures: bool = True
    """Its time or memory is a result, so it gets the allocator that any process has."""
    takes_turn: bool = True
    """False for a call that waits on the network, and so must hold up no one's timing."""


@dataclass(frozen=True)
class Reply:
    value: Any
    seconds: float


class Workers:
    """One fork server for each worker name, started on first use. Threads may share it."""

    def __init__(self) -> None:
        self._servers: dict[str, _Server] = {}
        self._channels: set[socket.socket] = set()
        self._lock, self._closed = threading.Lock(), False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            for server in self._servers.values():
                server.kill()
            for channel in self._channels:
                _hang_up(channel)

    def call(
        self,
        call: Call,
        log: Path,
        timeout: float | None,
        on_progress: OnProgress | None = None,
        on_wait: OnWait | None = None,
    ) -> Reply:
        """Runs the call in a fresh process whose output is appended to `log`."""
        with using_machine(alone=call.alone, on_wait=on_wait) if call.takes_turn else nullcontext():
            server, channel = self._connect(call.worker)
            start = time.monotonic()
            try:
                outcome = _ask(channel, call, log, timeout, on_progress)
            finally:
                with self._lock:
                    self._channels.remove(channel)
                with channel:
                    if not _hang_up(channel):  # it never forked: an import hangs
                        server.kill()
        if isinstance(outcome, Exception):
            raise outcome
        return Reply(outcome, time.monotonic() - start)

    def preload(self, worker: str, *names: str) -> None:
        """Has the fork server import these in the background. A later call reports any failure."""

        def load() -> None:
            imports = {str(number): Imported(name) for number, name in enumerate(names)}
            with suppress(Exception):
                self.call(
                    Call(worker, f"{__name__}:_nothing", imports),
                    Path(os.devnull),
                    _SECONDS_TO_IMPORT,
                )

        threading.Thread(target=load, daemon=True).start()

    def _connect(self, worker: str) -> tuple["_Server", socket.socket]:
        with self._lock:
            if self._closed:
                raise JobError("The sweep was stopped.")
            if worker not in self._servers or self._servers[worker].process.poll() is not None:
                self._servers[worker] = _Server()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._servers[worker].control, [b"+"], [theirs.fileno()])
            self._channels.add(ours)
            return self._servers[worker], ours


def _nothing(**_: object) -> None:
    pass


def _ask(
    channel: socket.socket, call: Call, log: Path, timeout: float | None, report: OnProgress | None
) -> object:
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        with Connection(os.dup(channel.fileno())) as connection:
            connection.send(log)
            connection.send((call.function, call.arguments, call.measures))
            while connection.poll(deadline and max(0, deadline - time.monotonic())):
                kind, content = connection.recv()
                if kind == "done":
                    return content
                if report:
                    report(*content)
    except (EOFError, ConnectionError):
        raise JobError(f"The {call.worker} worker died; job.log has its last words.") from None
    raise TimedOutError(f"Out of time in {call.function}. Raise `timeout` to allow more.")


def _hang_up(channel: socket.socket) -> bool:
    """Ends every process of a call. Says whether they are gone."""
    with suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
    gone = select.poll()
    gone.register(channel, select.POLLRDHUP)
    return bool(gone.poll(_SECONDS_TO_DIE * 1000))


class _Server:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                # -P: a file in the user's folder must not shadow a library.
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "infersweep.workers.fork_server",
                    str(theirs.fileno()),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | QUIET_LIBRARIES,
                start_new_session=True,
            )

    def kill(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.control.close()
