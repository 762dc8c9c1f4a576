"""The parent's side of the fork servers: a crash, hang or leak in a worker costs one call."""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from inspect import signature
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, ParamSpec, Self, TypeVar

from infersweep.base.turns import OnWait, using_machine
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


P = ParamSpec("P")
T = TypeVar("T")


class Import(NamedTuple):
    """A module for the fork server to import, so that each call need not."""

    module: str
    without: str = ""
    """A slow, optional module that this import must not bring in."""


@dataclass(frozen=True)
class Call(Generic[T]):
    worker: str
    function: str
    """`module:name`"""
    arguments: Mapping[str, Any]
    imports: Sequence[Import] = ()
    alone: bool = False
    """Whether all other work of infersweep on this machine must wait for it."""
    endless: bool = False
    """Whether it is exempt from the job's time limit."""
    measures: bool = True
    """Whether its time or memory is reported, so that it must run with the usual allocator."""
    takes_turn: bool = True
    """False for a call that waits on the network, and so must hold up no one's timing."""

    @staticmethod
    def of(
        worker: str, function: Callable[P, T], /, *given: P.args, **named: P.kwargs
    ) -> "Call[T]":
        """Makes a call whose arguments and result mypy checks."""
        arguments = signature(function).bind(*given, **named).arguments if given else named
        return Call(worker, f"{function.__module__}:{function.__name__}", arguments)


class Unimported:
    """Stands in for a slow module in the parent, so that `Call.of` can name its functions."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return SimpleNamespace(__module__=self._module, __name__=name)


class Reply(NamedTuple, Generic[T]):
    value: T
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
        call: Call[T],
        log: Path,
        timeout: float | None,
        on_progress: OnProgress | None = None,
        on_wait: OnWait | None = None,
    ) -> Reply[T]:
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

    def preload(self, worker: str, *modules: str) -> None:
        """Has the fork server import these in the background. A later call reports any failure."""
        call = replace(Call.of(worker, os.getpid), imports=list(map(Import, modules)))

        def load() -> None:
            with suppress(Exception):
                self.call(call, Path(os.devnull), _SECONDS_TO_IMPORT)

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


def _ask(
    channel: socket.socket,
    call: Call[T],
    log: Path,
    timeout: float | None,
    report: OnProgress | None,
) -> Any:
    deadline = None if timeout is None else time.monotonic() + timeout
    try:
        with Connection(os.dup(channel.fileno())) as connection:
            connection.send(log)
            connection.send(call)
            while connection.poll(deadline and max(0, deadline - time.monotonic())):
                kind, content = connection.recv()
                if kind == "done":
                    return content
                if report:
                    report(*content)
    except (EOFError, ConnectionError):
        raise JobError(f"The {call.worker} worker died; see the end of job.log.") from None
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
            # -P: a file in the user's folder must not shadow a library.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.fork_server", str(theirs.fileno())],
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
