"""Tells the user what is going on, on standard error."""

import threading
import time
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.text import Text

_LONGEST_SILENCE = 15  # seconds


class Progress:
    """Redraws only when there is news: frequent refreshes would disturb the timing."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False, force_jupyter=False)
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TextColumn("{task.fields[count]}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._line = self._bar.add_task("planning", count="")
        self._activity, self._waits = "planning", dict[int, str]()
        self._start = self._last_said = time.monotonic()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._bar.start()
        threading.Thread(target=self._break_silences, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, job: str, activity: str, done: int = 0, total: int = 0) -> None:
        description, count = f"{job}: {activity}", f"{done}/{total}" if total else ""
        self._activity = f"{description} {count}".strip()
        self._bar.update(
            self._line, description=description, completed=done, total=total or 1, count=count
        )
        self._bar.refresh()

    def waiting(self, job: str, why: str, whom: str) -> None:
        """Shows whom this thread waits for. An empty `whom` ends the wait."""
        thread, was_waiting = threading.get_ident(), bool(self._waits)
        if not whom:
            self._waits.pop(thread, None)
            return
        self._waits[thread] = news = f"{job}: waiting for {whom}, which {why}"
        if not was_waiting and time.monotonic() - self._last_said > _LONGEST_SILENCE / 3:
            self._say(news)

    def done(self, job: str, outcome: str) -> None:
        self._say(f"{job}: {outcome}")

    def _break_silences(self) -> None:
        while not self._closed.wait(self._last_said + _LONGEST_SILENCE - time.monotonic()):
            if time.monotonic() - self._last_said >= _LONGEST_SILENCE:
                self._say(next(iter(self._waits.copy().values()), self._activity))

    def _say(self, news: str) -> None:
        self._last_said = time.monotonic()
        stamp = f"[{self._last_said - self._start:4.0f} s] "
        self._console.print(Text.assemble((stamp, "dim"), news), soft_wrap=True)
