"""Runs a session or a build step in another Python, by talking to `remote_worker` there."""

import signal
import subprocess
import threading
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import remote_worker
from .loading import device_keywords
from .remote_worker import Message
from .tensors import Arrays, RefusedError, TensorSpec
from .timing import Regimen


class RemoteError(OSError):
    """The other interpreter raised an error, or died."""


class RemoteWorker:
    def __init__(self, python: str, entry: str) -> None:
        """`entry` is `module:name`. The worker imports that module's file, but not its package."""
        module, _, name = entry.rpartition(":")
        file = module if module.endswith(".py") else getattr(find_spec(module), "origin", "")
        self._process = process = subprocess.Popen(
            [python, remote_worker.__file__, file, name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, _stop, process)

    def ask(self, command: str, arrays: Arrays | None = None, **fields: Any) -> Message:
        process = self._process
        assert process.stdin
        assert process.stdout
        with self._lock:
            if not self._stop.alive:
                raise RemoteError("The model's interpreter has ended. Load the model again.")
            try:
                remote_worker.send(process.stdin, {"command": command, **fields}, arrays)
                reply, outputs = remote_worker.receive(process.stdout)
            except (EOFError, BrokenPipeError):
                code = process.wait()
                how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
                raise RemoteError(f"The model's interpreter {how}.") from None
            except BaseException:  # a late reply would be taken for the next request's
                self._stop()
                raise
        if "error" in reply:
            raise (RefusedError if reply["refused"] else RemoteError)(reply["error"])
        return reply, outputs


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class RemoteSession:
    """Like MeteredSession, but it measures in the other process, so the pipe is not timed."""

    def __init__(self, python: str, session: str, folder: Path, threads: int, device: str) -> None:
        self.worker, keywords = RemoteWorker(python, session), device_keywords(device)
        opened, _ = self.worker.ask("open", folder=folder, threads=threads, keywords=keywords)
        self.load_seconds: float = opened["seconds"]
        self.inputs = {
            name: TensorSpec(dtype, None if dims is None else tuple(dims))
            for name, (dtype, dims) in opened["inputs"].items()
        }

    def run(self, inputs: Arrays) -> Arrays:
        return self.worker.ask("run", inputs)[1]

    def added_memory_mb(self) -> float:
        return float(self.worker.ask("memory")[0]["mb"])

    def time(self, feeds: Sequence[Arrays], regimen: Regimen) -> tuple[list[float], float]:
        numbered = {f"{n} {name}": a for n, feed in enumerate(feeds) for name, a in feed.items()}
        reply, arrays = self.worker.ask("time", numbered, regimen=regimen)
        return arrays["samples"].tolist(), reply["busy"]
