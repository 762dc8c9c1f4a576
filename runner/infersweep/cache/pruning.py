"""Lists what the cache holds, and frees it."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from infersweep.base.files import LOCK, locked
from infersweep.cache import RUNNING, SEARCHES, SOURCES, STEPS, read_entry

_UNBUILT = {STEPS: "unfinished", SEARCHES: "search journal", SOURCES: "module from Python"}
"""What to call an item that no step has finished, by its folder."""


@dataclass(frozen=True)
class Item:
    path: Path
    what: str
    size: int
    used: float


def items(cache_dir: Path) -> list[Item]:
    """The least recently used first."""
    found = []
    for home in (home for kind in _UNBUILT for home in _ours(cache_dir / kind)):
        with suppress(FileNotFoundError):  # a build or another prune got there first
            entry = read_entry(home)
            unmade = _UNBUILT[home.parent.name]
            stats = [path.stat() for path in home.rglob("*") if path.is_file()]
            used = home.stat().st_mtime
            size = sum(stat.st_size for stat in stats)
            found.append(Item(home, entry.function if entry else unmade, size, used))
    return sorted(found, key=lambda item: item.used)


def prune(cache_dir: Path, unused_seconds: float | None, most_bytes: float | None) -> list[Item]:
    """Removes what is too old, then the oldest until the rest fits. Gives what it removed."""
    held, removed = items(cache_dir), []
    total, now = sum(item.size for item in held), time.time()
    for item in held:
        too_old = unused_seconds is not None and now - item.used >= unused_seconds
        if too_old or (most_bytes is not None and total > most_bytes):
            with suppress(BlockingIOError), locked(item.path, wait=False):
                if item.path.stat().st_mtime < _earliest_running_sweep(cache_dir):
                    shutil.rmtree(item.path, ignore_errors=True)  # NFS keeps an open file
                    removed.append(item)
                    total -= item.size
    return removed


def _earliest_running_sweep(cache_dir: Path) -> float:
    starts = [float("inf")]
    for mark in _ours(cache_dir / RUNNING):
        with suppress(FileNotFoundError):
            try:
                with locked(mark, wait=False):
                    shutil.rmtree(mark, ignore_errors=True)  # its sweep was killed
            except BlockingIOError:
                starts.append(mark.stat().st_mtime)
    return min(starts)


def _ours(folder: Path) -> list[Path]:
    """`cache_dir` may be any folder, so an entry is known by its name and its lock."""
    homes = (lock.parent for lock in folder.glob(f"{'[0-9a-f]' * 32}/{LOCK}"))
    return [home for home in homes if not home.is_symlink()]
