"""Has the kernel that produces an int8 product's input quantize it too, which saves a pass."""

from dataclasses import replace
from typing import Any

import numpy as np

from infersweep_tvm.kernels.elementwise import Elementwise
from infersweep_tvm.kernels.product import Product
from infersweep_tvm.kernels.storage import Blocks
from infersweep_tvm.lowering.program import Launch, Program, Quantized, Stock, Tensor, View

_SMALLEST = 16
"""A shorter block would cost more to rescale than to multiply."""
_UNSMOOTHED = 128
"""Without smoothing a few channels are outliers, which then spoil only their own block."""


def add_twin(program: Program, view: View, smoothing: Any) -> Quantized | None:
    """The view's tensor in blocks along its last axis. None if its kernel cannot write that."""
    makers = (n for n, step in enumerate(program.steps) if step.output is view.tensor)
    place, layout = next(makers, None), view.layout
    if place is None or not isinstance(launch := program.steps[place], Launch):
        return None
    length, total, kernel = layout.shape[-1], view.tensor.shape[0], launch.workload.kernel
    starts = total, layout.offset, *layout.strides[:-1]
    if not layout.is_contiguous(len(layout.shape) - 1) or any(start % length for start in starts):
        return None
    if twin := launch.quantized:
        is_same = twin.blocks.length == length and np.array_equal(smoothing, twin.smoothing)  # type: ignore[arg-type]
        return twin if is_same else None
    offered = [kernel.width] if isinstance(kernel, Elementwise) else list(kernel.block_sizes)
    if smoothing is None:
        offered = [_UNSMOOTHED if size % _UNSMOOTHED == 0 else size for size in offered]
    fitting = (size for size in offered if length % size == 0 and size >= min(length, _SMALLEST))
    if not (size := next(fitting, 0)):
        return None
    if isinstance(kernel, Product):
        kernel = replace(kernel, span=size)
    blocks = Blocks(total // length, length, size, smoothing is not None)
    twin = Quantized(blocks, Tensor((total,), "uint8"), Tensor((blocks.count,)), smoothing)
    types = replace(launch.workload.types, blocks=blocks)
    workload = replace(launch.workload, kernel=kernel, types=types)
    program.steps[place] = replace(launch, workload=workload, quantized=twin)
    return twin


def drop_unread_floats(program: Program) -> None:
    """A value that only int8 products read is never stored as floats."""
    read = {view.tensor for view in program.outputs.values()}
    for step in program.steps:
        if isinstance(step, Stock):
            read.update(view.tensor for view in step.inputs)
        else:
            read.update(step.inputs + step.operands)
    for place, step in enumerate(program.steps):
        if isinstance(step, Launch) and step.quantized and step.output not in read:
            types = replace(step.workload.types, only_blocks=True)
            program.steps[place] = replace(step, workload=replace(step.workload, types=types))
