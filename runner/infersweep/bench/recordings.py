"""Keeps a model's outputs on disk, one call after another, so that they need not fit in memory."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from infersweep.serving.remote_worker import Message, receive, send
from infersweep.serving.tensors import Arrays

_FILE = "outputs.bin"
VARIES = "varies"
"""A probe leaves this file beside its recording if the same inputs gave different outputs."""


def record(folder: Path, outputs: Arrays, padded: bool = False) -> None:
    """`padded` says that the call's inputs were padded, and so its outputs may be."""
    with (folder / _FILE).open("ab") as file:
        send(file, {"padded": padded}, outputs)


def replay(folder: Path) -> Iterator[Message]:
    with (folder / _FILE).open("rb") as file:
        while file.peek(1):
            yield receive(file)


@dataclass(frozen=True)
class Paired:
    """The calls of two recordings, as the comparator reads them."""

    ours: Path
    exact: Path
    required: Collection[str] | None = None
    """The outputs that count even if ours lacks them. By default, all do."""

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        calls = zip(replay(self.ours), replay(self.exact), strict=True)
        for (about_ours, ours), (about_exact, exact) in calls:
            if self.required is not None:
                exact = {n: a for n, a in exact.items() if n in self.required or n in ours}
            trimmed = _unpadded(ours, exact) if about_ours["padded"] else ours
            yield trimmed, _unpadded(exact, ours) if about_exact["padded"] else exact


def _unpadded(outputs: Arrays, like: Arrays) -> Arrays:
    return {
        name: array[tuple(map(slice, like[name].shape))]
        if name in like and like[name].ndim == array.ndim > 0
        else array
        for name, array in outputs.items()
    }
