"""What an ONNX file declares. It is apart from the reader, so that using it imports no onnx."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from infersweep.serving.tensors import TensorSpec


@dataclass(frozen=True)
class OnnxHeader:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    opsets: dict[str, int]
    layers: tuple[str, ...]
    operators: Counter[str]
    side_files: tuple[Path, ...]
    index_limits: dict[str, int]
    probability_outputs: tuple[str, ...]
    """The outputs of a softmax or a sigmoid."""
    other_outputs: dict[str, str]
    """The kind of each output that is no tensor. A ZipMap's table is among `outputs` too."""
    deciding_inputs: tuple[str, ...]
    """The inputs whose values set the amount of work, such as a length or a threshold."""
    reduced_precision: str
    """`int8` or `fp16`, if the file already uses it. Otherwise it is empty."""

    @property
    def is_convolutional(self) -> bool:
        return self.operators["Conv"] > self.operators["MatMul"]
