"""The parent's side of the fork servers: a crash, hang or leak in a worker costs one call."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from infersweep.errors import JobError, TimedOutError
from infersweep.machine import using_machine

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

OnProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Imported:
    """An argument that the fork server imports, so that the parent need not."""

    name: str
    """`module:name`"""


@dataclass(frozen=True)
class Call:
    worker: str
    function: str
    arguments: Mapping[str, Any]
    alone: bool = False
    """Nothing else of ours may run meanwhile."""
    endless: bool = False
    """The job's time limit does not apply."""


@dataclass(frozen=True)
class Reply:
    value: Any
    seconds: float


class Workers:
    """One fork server for each worker name, started on first use."""

    def __init__(self) -> None:
        self._servers: dict[str, _Server] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._servers:
            self._servers.popitem()[1].kill()

    def call(
        self, call: Call, log: Path, timeout: float | None, on_progress: OnProgress | None = None
    ) -> Reply:
        """Runs the call in a fresh process whose output is appended to `log`."""
        with using_machine(alone=call.alone):
            server = self._servers.pop(call.worker, None) or _Server()
            start = time.monotonic()
            try:
                outcome = server.ask(call, log, timeout, on_progress)
            except BaseException:
                server.kill()
                raise
            self._servers[call.worker] = server
        if isinstance(outcome, Exception):
            raise outcome
        return Reply(outcome, time.monotonic() - start)


class _Server:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                # -P: a file in the user's folder must not shadow a library.
                [sys.executable, "-P", "-m", "infersweep.fork_server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | QUIET_LIBRARIES,
                start_new_session=True,
            )

    def ask(
        self, call: Call, log: Path, timeout: float | None, on_progress: OnProgress | None
    ) -> object:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            self.connection.send(log)
            self.connection.send((call.function, call.arguments))
            while self.connection.poll(deadline and max(0, deadline - time.monotonic())):
                kind, content = self.connection.recv()
                if kind == "done":
                    return content
                if on_progress:
                    on_progress(*content)
        except (EOFError, ConnectionError):
            raise JobError(f"The {call.worker} worker died; job.log has its last words.") from None
        raise TimedOutError(f"Out of time in {call.function}. Raise `timeout` to allow more.")

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()
