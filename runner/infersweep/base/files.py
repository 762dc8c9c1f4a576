"""Writes files safely, locks folders, and names paths as a user would."""

import csv
import fcntl
import io
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from infersweep.errors import InputError

LOCK = ".lock"


def write_whole(path: Path, text: str) -> None:
    """Replaces the file atomically. Hard links to the old file keep the old content."""
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_table(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes a CSV file that is safe to open in a spreadsheet."""
    writer = csv.writer(text := io.StringIO())
    writer.writerows(rows[:1])
    writer.writerows(map(_inert, row.values()) for row in rows)
    write_whole(path, text.getvalue())


def _inert(cell: object) -> object:
    """Quotes a text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


@contextmanager
def locked(folder: Path, *, exclusive: bool = True, wait: bool = True) -> Iterator[None]:
    """Locks a folder. The kernel lets go when the process ends, however it ends.

    Without `wait`, it raises BlockingIOError if the lock is taken. NFS shares only the locks of
    files that are open for writing, so the lock is on a file inside.
    """
    mode = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            handle = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:  # its last holder has just removed it
            continue
        try:
            fcntl.flock(handle, mode)
            if os.fstat(handle).st_nlink:  # else its last holder removed it meanwhile
                yield
                return
        finally:
            os.close(handle)


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise InputError(f"{path} needs a home folder, and there is none. Set HOME.") from None


def require_working_folder() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder was deleted. Change to one that exists.") from None


def near(path: Path) -> str:
    """The path relative to the working folder, if it lies inside it."""
    try:
        return os.fspath(path.absolute().relative_to(Path.cwd()))
    except (ValueError, FileNotFoundError):
        return os.fspath(path)
