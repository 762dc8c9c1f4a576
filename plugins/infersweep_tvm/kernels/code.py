"""Writes TIR as one would write C: loops, vector loads and stores, and local variables.

`for i in code.loop(n)` runs its body once, to write a loop. A plain Python loop unrolls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from infersweep_tvm.kernels.layout import Axes
from infersweep_tvm.library import Expr, s_tir, tirx, tvm
from infersweep_tvm.target import Processor

_LARGEST_ON_STACK = 32_768  # floats; anything larger comes from TVM's per-thread pool
_PREFETCH_TO_L2 = 2
ROUND_TO_INTEGER = 1.5 * 2**23
"""Adding it to a float leaves the nearest integer in the low bits."""
CHAINS = 4  # independent sums, to hide the latency of an addition
Read = Callable[[Expr, int], Expr]
"""Loads values, given a column and a number of lanes."""


class Code:
    def __init__(self, processor: Processor) -> None:
        self.processor = processor
        self._blocks: list[list[Any]] = [[]]

    def function(self, parameters: Sequence["Buffer"]) -> Any:
        root = s_tir.SBlock([], [], [], "root", _block(self._blocks[0]))  # Relax expects one
        body = s_tir.SBlockRealize([], True, root)
        return tirx.PrimFunc([buffer.tir for buffer in parameters], body)

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def loop(self, extent: Expr, *, parallel: bool = False) -> Iterator[Expr]:
        if isinstance(extent, int) and extent <= 1:
            yield from range(extent)
            return
        index = tirx.Var("i", "int64")
        self._blocks.append([])
        yield index
        body = _block(self._blocks.pop())
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        self.emit(tirx.For(index, _index(0), _index(extent), kind, body))

    def nest(self, axes: Axes) -> Iterator[tuple[Expr, Expr]]:
        """Emits a loop for each axis. Yields the flat iteration index and the offset."""
        if not axes:
            yield 0, 0
            return
        extent, stride = axes[-1]
        for step, offset in self.nest(axes[:-1]):
            for index in self.loop(extent):
                yield step * extent + index, offset + index * stride

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = _block(self._blocks.pop())
        if condition is not False:
            self.emit(body if condition is True else tirx.IfThenElse(condition, body, None))

    @contextmanager
    def apart(self, name: str) -> Iterator[None]:
        """Outlines the body into a separate function, so that it gets all the registers."""
        self._blocks.append([])
        yield
        body = _block(self._blocks.pop())
        self.emit(tirx.AttrStmt(0, "compute_scope", tvm.ir.StringImm(name), body))
        # Without a statement here TVM keeps the body's debug location, and LLVM rejects the caller.
        self.emit(tirx.Evaluate(1))

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int | float):
            return value
        variable = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def scratch(self, size: int, dtype: str = "float32") -> "Buffer":
        buffer = Buffer(self, size, dtype)
        on_stack = {"disable_lower_builtin": _index(1)} if size <= _LARGEST_ON_STACK else {}
        self.emit(tirx.AllocBuffer(buffer.tir, annotations=on_stack))
        return buffer

    def register(self, value: Expr) -> "Register":
        return Register(self, value)


class Buffer:
    """A flat array."""

    def __init__(self, code: Code, size: int, dtype: str = "float32") -> None:
        self.code, self.dtype = code, dtype
        self.tir = tirx.decl_buffer((_index(size),), dtype, "data", layout=None)

    @property
    def raw(self) -> "Buffer":
        """The same memory, read and written as it is stored."""
        return self

    def raw_zero(self) -> Expr:
        return tirx.const(0, self.dtype)

    def load(self, at: Expr, lanes: int = 1, stride: int = 1) -> Expr:
        if stride == 0:
            return splat(self.load(at), lanes)
        return tirx.BufferLoad(self.tir, [_span(at, lanes, stride)])

    def store(self, at: Expr, value: Expr) -> None:
        self.code.emit(tirx.BufferStore(self.tir, value, [_span(at, lanes_of(value), 1)]))

    def prefetch(self, at: Expr, *, to_write: bool = False) -> None:
        """Never faults, so `at` may lie past the end."""
        address = tirx.address_of(self.raw.load(at))
        call = tirx.call_intrin("void", "tirx.prefetch", address, int(to_write), _PREFETCH_TO_L2, 1)
        self.code.emit(tirx.Evaluate(call))


class Register:
    """A vector that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, code: Code, value: Expr) -> None:
        self.lanes = lanes_of(value)
        self.buffer = code.scratch(self.lanes, str(value.ty).partition("x")[0])
        self.set(value)

    @property
    def value(self) -> Expr:
        return self.buffer.load(0, self.lanes)

    def set(self, value: Expr) -> None:
        self.buffer.store(0, value)


def lanes_of(value: Expr) -> int:
    return int(str(value.ty).partition("x")[2] or 1)


def cast(value: Expr, dtype: str) -> Expr:
    return tirx.Cast(vector_type(dtype, lanes_of(value)), value)


def bits_as(value: Expr, dtype: str) -> Expr:
    """The same bits, as however many values of `dtype` they make."""
    old, new = (tvm.DataType(one) for one in (str(value.ty), dtype))
    return tirx.reinterpret(vector_type(dtype, old.bits * old.lanes // new.bits), value)


def vector_type(dtype: str, lanes: int) -> str:
    return f"{dtype}x{lanes}" if lanes > 1 else dtype


def splat(value: Expr, lanes: int) -> Expr:
    scalar = tirx.const(value, "float32") if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def across_lanes(code: Code, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    while (lanes := lanes_of(vector)) > 1:
        whole = [code.let(vector)]
        halves = range(lanes // 2), range(lanes // 2, lanes)
        vector = combine(*(tirx.Shuffle(whole, list(half)) for half in halves))
    return code.let(vector)


def spans(code: Code, width: int, start: int = 0) -> Iterator[tuple[Expr, int]]:
    """Covers each column once, without overlap: whole vectors in a loop, then narrower ones."""
    while start < width:
        lanes = code.processor.lanes_for(width - start)
        count = (width - start) // lanes
        for vector in code.loop(count):
            yield start + vector * lanes, lanes
        start += count * lanes


def fold(
    code: Code, width: int, read: Read, combine: Callable[[Expr, Expr], Expr], neutral: float
) -> Expr:
    lanes = code.processor.lanes_for(width)
    count = min(CHAINS, width // lanes)
    chains = [code.register(splat(neutral, lanes)) for _ in range(count)]
    for group in code.loop(width // (count * lanes)):
        for index, chain in enumerate(chains):
            chain.set(combine(chain.value, read((group * count + index) * lanes, lanes)))
    for chain in chains[1:]:
        chains[0].set(combine(chains[0].value, chain.value))
    rest = code.register(splat(neutral, 1))
    for column, narrow in spans(code, width, start=width - width % (count * lanes)):
        value = read(column, narrow)
        if narrow == lanes:
            chains[0].set(combine(chains[0].value, value))
        else:
            rest.set(combine(rest.value, across_lanes(code, value, combine)))
    return code.let(combine(across_lanes(code, chains[0].value, combine), rest.value))


def quotient(index: Expr, divisor: int) -> Expr:
    """Truncating division, which is enough because indices are never negative."""
    return index // divisor if isinstance(index, int) else tirx.truncdiv(index, divisor)


def unravel(index: Expr, extents: Sequence[int]) -> list[Expr]:
    digits = []
    for extent in reversed(extents[1:]):
        rest = quotient(index, extent)
        digits.append(index - rest * extent if extent > 1 else 0)
        index = rest
    return [index, *reversed(digits)] if extents else []


def offset_in(axes: Axes, index: Expr) -> Expr:
    """The memory offset of iteration `index` of a loop nest."""
    digits = unravel(index, [extent for extent, _ in axes])
    return sum(digit * stride for digit, (_, stride) in zip(digits, axes, strict=True) if stride)


def at_most(index: Expr, limit: int) -> Expr:
    return min(index, limit) if isinstance(index, int) else tirx.min(index, limit)


def vector_start(vector: Expr, lanes: int, extent: int) -> Expr:
    """The last vector of an axis overlaps the one before it, so no kernel needs a scalar tail."""
    return at_most(vector * lanes, extent - lanes)


def within(*bounded: tuple[Expr, int]) -> Expr:
    """Whether each index lies in 0 <= index < its extent."""
    return tirx.all(*(tirx.all(_index(i) >= 0, _index(i) < extent) for i, extent in bounded))


def ceil_div(count: int, divisor: int) -> int:
    return -(-count // divisor)


def _index(value: Expr) -> Expr:
    return tirx.IntImm("int64", value) if isinstance(value, int) else value


def _span(at: Expr, lanes: int, stride: int) -> Expr:
    return tirx.Ramp(_index(at), _index(stride), lanes) if lanes > 1 else _index(at)


def _block(statements: Sequence[Any]) -> Any:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
