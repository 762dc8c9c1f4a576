"""Fits rows to what a session takes: its names, its types and its fixed sizes."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from infersweep.backend import Session
from infersweep.errors import UnsupportedError
from infersweep.shapes import Arrays


def by_session_names(session: Session, arrays: Arrays) -> Arrays:
    for name in session.inputs.keys() - arrays.keys():
        raise UnsupportedError(f"The model needs an input named {name}, which its task lacks.")
    return {
        name: np.asarray(arrays[name], spec.dtype, order="C")
        for name, spec in session.inputs.items()
    }


def run_rows(
    session: Session, rows: Iterable[Arrays], padding: Mapping[str, int] | None = None
) -> Iterator[Arrays]:
    """The outputs for each row. Rows go one by one and unpadded unless the session's size is fixed.

    `padding` holds the value that pads each input on the right, where that is not 0.
    """
    spec = next(iter(session.inputs.values()))
    batch_size = spec.fixed(0) or 1
    length = spec.fixed(1) if padding is not None else None
    remaining = iter(rows)
    while real := list(islice(remaining, batch_size)):
        filled = real + real[-1:] * (batch_size - len(real))
        batch = {}
        for name in real[0]:
            parts = [row[name] for row in filled]
            if padding is not None and (length or batch_size > 1):
                target, value = length or max(map(len, parts)), padding.get(name, 0)
                parts = [np.pad(p, (0, target - len(p)), constant_values=value) for p in parts]
            batch[name] = np.stack(parts)
        outputs = session.run(by_session_names(session, batch))
        for index in range(len(real)):
            yield {name: output[index] for name, output in outputs.items()}
