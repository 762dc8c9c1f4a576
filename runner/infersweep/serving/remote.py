"""Our side of `guest`: a session, or a step, that runs in another interpreter."""

import os
import signal
import subprocess
import threading
import weakref
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from infersweep.serving import remote_worker as guest
from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec


class GuestError(OSError):
    """The other interpreter raised an error, or died."""


class Guest:
    def __init__(self, python: str | os.PathLike[str], target: str) -> None:
        """`target` is `module:name`. Only that module's file is run there, not its package."""
        module, _, name = target.partition(":")
        self._process = process = subprocess.Popen(
            [python, guest.__file__, getattr(find_spec(module), "origin", ""), name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, _stop, process)

    def ask(self, command: str, arrays: Arrays | None = None, **fields: Any) -> guest.Message:
        process = self._process
        assert process.stdin
        assert process.stdout
        with self._lock:
            if not self._stop.alive:
                raise GuestError("The model's interpreter has ended. Load the model again.")
            try:
                guest.send(process.stdin, {"command": command, **fields}, arrays)
                reply, outputs = guest.receive(process.stdout)
            except (EOFError, BrokenPipeError):
                code = process.wait()
                how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
                raise GuestError(f"The model's interpreter {how}.") from None
            except BaseException:  # its late answer would pass for the next question's
                self._stop()
                raise
        if "error" in reply:
            raise (RefusedError if reply["refused"] else GuestError)(reply["error"])
        return reply, outputs


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


class GuestSession:
    def __init__(
        self, folder: Path, threads: int, *, python: str, session: str, **keywords: Any
    ) -> None:
        self.guest = Guest(python, session)
        opened, _ = self.guest.ask("open", folder=folder, threads=threads, keywords=keywords)
        self.load_seconds: float = opened["seconds"]
        self.inputs = {
            name: TensorSpec(dtype, None if dims is None else tuple(dims))
            for name, (dtype, dims) in opened["inputs"].items()
        }

    def run(self, inputs: Arrays) -> Arrays:
        return self.guest.ask("run", inputs)[1]
