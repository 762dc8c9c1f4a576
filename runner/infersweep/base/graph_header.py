"""What an ONNX file or a .pt2 declares. It is apart from the readers, so it imports no onnx."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from infersweep.serving.tensors import Shapes, TensorSpec


@dataclass(frozen=True)
class GraphHeader:
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    operators: Counter[str]
    index_limits: dict[str, int]
    probability_outputs: tuple[str, ...]
    """The outputs of a softmax or a sigmoid."""
    opsets: dict[str, int] = field(default_factory=dict)
    layers: tuple[str, ...] = ()
    side_files: tuple[Path, ...] = ()
    other_outputs: dict[str, str] = field(default_factory=dict)
    """The kind of each output that is no tensor. A ZipMap's table is among `outputs` too."""
    deciding_inputs: tuple[str, ...] = ()
    """The inputs whose values set the amount of work, such as a length or a threshold."""
    reduced_precision: str = ""
    """`int8` or `fp16`, if the file already uses it. Otherwise it is empty."""
    metadata: dict[str, str] = field(default_factory=dict)
    example_shapes: Shapes = field(default_factory=dict)
    """The shapes that it was exported with, if it records them."""

    @property
    def is_convolutional(self) -> bool:
        return self.operators["Conv"] > self.operators["MatMul"]
