"""Runs a function in a forked child, so that a crash or a hang cannot harm the caller."""

import faulthandler
import multiprocessing
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar, cast

from infersweep.errors import InfersweepError, JobError, TimedOutError, UnsupportedError, in_brief
from infersweep.serving.remote import RemoteError
from infersweep.serving.tensors import RefusedError

T = TypeVar("T")
_to_parent: Connection | None = None


def isolated(
    work: Callable[[], T],
    timeout: float | None = None,
    on_progress: Callable[[str, int, int], None] | None = None,
) -> T:
    """Raises an InfersweepError that says what happened if `work` raises, crashes or hangs."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_run, args=[work, writer])
    deadline = None if timeout is None else time.monotonic() + timeout
    with writer:
        child.start()
    try:
        while reader.poll(deadline and max(0, deadline - time.monotonic())):
            kind, content = reader.recv()
            if kind == "value":
                return cast(T, content)
            if kind == "error":
                raise content
            if on_progress:
                on_progress(*content)
        raise TimedOutError(f"No answer in {timeout:g} s.")
    except EOFError:
        child.join()
        raise JobError(_cause_of_death(child.exitcode or 0)) from None
    finally:
        child.kill()
        child.join()
        reader.close()


def report_progress(activity: str, done: int, total: int) -> None:
    """Moves the progress bar, from inside a worker."""
    if _to_parent:
        _to_parent.send(("progress", (activity, done, total)))


def describe(error: Exception) -> InfersweepError:
    """Logs the traceback, and gives an error that the parent can read without the library."""
    if isinstance(error, InfersweepError):
        return error
    if isinstance(error, RefusedError):
        return UnsupportedError(str(error))
    if isinstance(error, RemoteError):
        return JobError(f"{in_brief(error)} See job.log.")
    if isinstance(error, MemoryError):
        return JobError(f"The worker ran out of memory. {error}")
    traceback.print_exception(error)
    return JobError(f"{type(error).__name__}: {in_brief(error)}")


def _run(work: Callable[[], object], parent: Connection) -> None:
    global _to_parent
    _to_parent = parent
    faulthandler.enable(sys.__stderr__ or sys.stderr)
    try:
        message = "value", work()
    except Exception as error:
        message = "error", describe(error)
    sys.stdout.flush()
    sys.stderr.flush()
    parent.send(message)


def _cause_of_death(code: int) -> str:
    if code == -signal.SIGKILL:
        return "The worker was killed, most likely for want of memory."
    how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
    return f"The worker {how}; see the end of job.log."
