"""The file of packed weights."""

from typing import Any, BinaryIO

from numpy.typing import NDArray

from infersweep.serving.tensors import Shape
from infersweep_tvm.lowering.program import content_key, raw_bytes
from infersweep_tvm.session import ALIGNMENT


class WeightsFile:
    """Keeps weights out of the library, so that it links fast. Equal arrays are stored once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.entries: list[tuple[int, Shape, str]] = []
        self._numbers: dict[object, int] = {}

    def add(self, array: NDArray[Any]) -> int:
        if (key := content_key(array)) not in self._numbers:
            self._numbers[key] = len(self.entries)
            self.entries.append((self.file.tell(), array.shape, array.dtype.name))
            self.file.write(raw_bytes(array))
            self.file.write(bytes(-array.nbytes % ALIGNMENT))
        return self._numbers[key]
