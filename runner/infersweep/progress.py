"""Tells the user what is going on, on standard error."""

import time
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.text import Text


class Progress:
    """Redraws only when there is news: a refresh thread would disturb the timing."""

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
        self._start = self._last_said = time.monotonic()

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, job: str, activity: str, done: int = 0, total: int = 0) -> None:
        description, count = f"{job}: {activity}", f"{done}/{total}" if total else ""
        self._bar.update(
            self._line, description=description, completed=done, total=total or 1, count=count
        )
        self._bar.refresh()
        if not self._console.is_terminal and total and time.monotonic() - self._last_said > 15:
            self._say(f"{description} {count}")

    def done(self, job: str, outcome: str) -> None:
        self._say(f"{job}: {outcome}")

    def _say(self, news: str) -> None:
        self._last_said = time.monotonic()
        stamp = f"[{self._last_said - self._start:4.0f} s] "
        self._console.print(Text.assemble((stamp, "dim"), news), soft_wrap=True)
