"""A kernel with its epilogue and the types of its buffers, as one function to compile."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from infersweep.serving.tensors import Shape, format_shape
from infersweep_tvm.kernels.base import Kernel, Output, Schedule, Weights
from infersweep_tvm.kernels.code import Buffer, Code
from infersweep_tvm.kernels.formula import Formula
from infersweep_tvm.kernels.storage import SLACK, AffineBuffer, Blocks, BlockWriter
from infersweep_tvm.target import Processor

OWN_KERNEL = "infersweep.kernel"
_OPAQUE = 8  # the op_pattern that Relax fuses with nothing


@dataclass(frozen=True)
class Types:
    """Which of a workload's buffers are not plain floats. They count: inputs, operands, output."""

    affine: tuple[int, ...] = ()
    in_blocks: tuple[int, ...] = ()
    """The inputs that hold a `Blocks` tensor's bytes. Its scales are the next input."""
    blocks: Blocks | None = None
    """How the output is quantized too."""
    only_blocks: bool = False


class Argument(NamedTuple):
    role: Literal["input", "weights", "operand", "affine", "smoothing", "output"]
    size: int
    dtype: str = "float32"


@dataclass(frozen=True)
class Workload:
    """A kernel with its epilogue and its buffers' sizes. Equal ones are built and tuned once."""

    kernel: Kernel
    epilogue: Formula
    inputs: tuple[int, ...]
    weights: Shape | None
    operands: tuple[int, ...]
    output: int
    types: Types = field(default=Types(), repr=False)

    @cached_property
    def name(self) -> str:
        """Stored records use these names, so a float workload's must never change."""
        text, integers = repr(self), getattr(self.kernel, "integers", None)
        if integers or self.types != Types():
            text += repr([self.types, integers])
        hashed = hashlib.sha256(json.dumps(text).encode())
        return f"{type(self.kernel).__name__.lower()}_{hashed.hexdigest()[:12]}"

    @property
    def sizes(self) -> str:
        """The sizes as a profile shows them."""
        weights = f" from {format_shape(self.weights)}" if self.weights else ""
        return f"{self.output // self.kernel.columns}x{self.kernel.columns}{weights}"

    def arguments(self, packed: Weights | None) -> list[Argument]:
        """What its function takes, in order."""
        types, blocks = self.types, self.types.blocks
        roles: list[Any] = [
            *["input"] * len(self.inputs),
            *["operand"] * len(self.operands),
            "output",
        ]
        *read, output = (
            Argument(role, size + SLACK, "uint8")
            if number in types.affine + types.in_blocks
            else Argument(role, size)
            for number, (role, size) in enumerate(
                zip(roles, (*self.inputs, *self.operands, self.output), strict=True)
            )
        )
        if packed is not None:
            read.insert(len(self.inputs), Argument("weights", packed.size))
        if types.affine:
            read.append(Argument("affine", 4 * len(types.affine)))
        if not blocks:
            return [*read, output]
        return [
            *read,
            *[Argument("smoothing", 2 * blocks.length)] * blocks.smoothed,
            *[output] * (not types.only_blocks),
            Argument("output", self.output + SLACK, "uint8"),
            Argument("output", blocks.count),
        ]

    def function(self, schedule: Schedule, processor: Processor, packed: Weights | None) -> Any:
        code, types, given = Code(processor), self.types, defaultdict[str, list[Buffer]](list)
        for role, size, dtype in self.arguments(packed):
            given[role].append(Buffer(code, size, dtype))
        parameters = [buffer for buffers in given.values() for buffer in buffers]
        *read, output = *given["input"], *given["operand"], given["output"][0]
        *read, output = (
            AffineBuffer(raw, given["affine"][0], types.affine.index(n))
            if n in types.affine
            else raw
            for n, raw in enumerate([*read, output])
        )
        inputs, operands = read[: len(self.inputs)], read[len(self.inputs) :]
        writer = None
        if types.blocks:
            (*_, values, scales), smoothing = given["output"], next(iter(given["smoothing"]), None)
            writer = BlockWriter(types.blocks, values, scales, smoothing)
        stored = None if types.only_blocks else output
        out = Output(code, stored, self.kernel.columns, self.epilogue, operands, writer)
        self.kernel.write(code, schedule, [*inputs, *given["weights"]], out)
        attributes = {OWN_KERNEL: True, "op_pattern": _OPAQUE, "tirx.noalias": True}
        return code.function(parameters).with_attr(attributes)
