"""Lets processes take turns at something, in the order that they asked.

Each leaves a ticket in a shared folder, and waits for the tickets that it conflicts with. A ticket
counts only while its process keeps it locked and fresh, so one that was killed or stopped holds
up no one.
"""

import fcntl
import os
import pwd
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

OnWait = Callable[[str], None]
"""Gets who is being waited for, and an empty text when the wait is over."""

STALE_SECONDS = 10
_SHARED = Path("/tmp")  # not TMPDIR: all users must agree on it
_REFRESH_SECONDS, _PATIENCE_SECONDS, _LONGEST_PAUSE = 2, 1, 0.1


@contextmanager
def turn(folder: Path, *, alone: bool, on_wait: OnWait | None = None) -> Iterator[None]:
    """Turns that are not `alone` may overlap each other."""
    kind = "alone" if alone else "shared"
    ticket = folder / f"{time.time_ns():020}-{os.getpid()}-{secrets.token_hex(4)}.{kind}"
    draft = folder / f".{ticket.name}"  # an unlocked ticket would pass for a dead process's
    with draft.open("xb") as file, _kept_fresh(file.fileno()):
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            os.fchmod(file.fileno(), 0o644)
            draft.rename(ticket)
            _wait(ticket, file.fileno(), on_wait or (lambda _: None))
            yield
        finally:
            ticket.unlink(missing_ok=True)


def using_machine(
    name: str = "turns", *, alone: bool, on_wait: OnWait | None = None
) -> AbstractContextManager[None]:
    """Takes a turn among all infersweep processes here. Timing is `alone`; other work shares."""
    folder = _SHARED / f"infersweep-{name}"
    if not folder.exists():
        folder.mkdir(exist_ok=True)
        with suppress(PermissionError):  # another user has just made it
            folder.chmod(0o1777)
    return turn(folder, alone=alone, on_wait=on_wait)


def _wait(ticket: Path, handle: int, on_wait: OnWait) -> None:
    """Claims the turn by growing the ticket to one byte, then looks again for a rival claim."""
    start = time.monotonic()
    try:
        while True:
            if not (other := _in_the_way(ticket)):
                os.ftruncate(handle, 1)
                if not (other := _in_the_way(ticket)):
                    return
                os.ftruncate(handle, 0)
            if (waited := time.monotonic() - start) > _PATIENCE_SECONDS:
                on_wait(_owner(*other))
            time.sleep(min(0.001 + waited / 20, _LONGEST_PAUSE))
    finally:
        on_wait("")


def _in_the_way(ticket: Path) -> tuple[Path, int] | None:
    """A live, conflicting ticket that is running or came earlier, with its owner's user id."""
    for other in sorted(ticket.parent.glob("[0-9]*-[0-9]*-*.*")):
        if other != ticket and ".alone" in (other.suffix, ticket.suffix):
            stat = _stat_if_locked(other)
            is_fresh = stat and time.time() - stat.st_mtime < STALE_SECONDS
            if stat and is_fresh and (stat.st_size or other.name < ticket.name):
                return other, stat.st_uid
    return None


def _stat_if_locked(ticket: Path) -> os.stat_result | None:
    with suppress(OSError):
        handle = os.open(ticket, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
            ticket.unlink()  # its process was killed
        except BlockingIOError:
            return os.fstat(handle)
        finally:
            os.close(handle)
    return None


def _owner(ticket: Path, user: int) -> str:
    """Names a ticket's process and user. Empty for this process, whose calls often queue."""
    if (process := ticket.name.split("-")[1]) == str(os.getpid()) or not process.isdigit():
        return ""
    try:
        return f"process {process} of {pwd.getpwuid(user).pw_name}"
    except KeyError:
        return f"process {process} of user {user}"


@contextmanager
def _kept_fresh(handle: int) -> Iterator[None]:
    done = threading.Event()

    def refresh() -> None:
        while not done.wait(_REFRESH_SECONDS):
            os.utime(handle)

    (thread := threading.Thread(target=refresh, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
