"""The inner step of the product kernel, for each type and instruction set.

A step adds the products of a few 32-bit words to a vector of sums. A word is one float, or four
bytes along the depth: unsigned activations on the left, signed weights on the right. No step can
saturate or round an integer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep_tvm.kernels.code import Buffer, bits_as, lanes_of, splat, vector_type
from infersweep_tvm.library import Expr, tirx
from infersweep_tvm.target import Processor

WORD = 4  # bytes
PAIR_LIMIT = 128
"""The most that weights of one sign may add up to in a 16-bit sum, as 255 * 128 < 2^15."""
_WORDS = (4, 2, 1)
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def instruction(name: str, dtype: str, lanes: int, *arguments: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), f"llvm.{name}", *arguments)


@dataclass(frozen=True)
class Step:
    """One fused multiply-add of floats. The integer steps override it."""

    words: int = 1
    """How many words along the depth it takes at once."""
    spare: int = 1
    """The registers that it needs besides the sums and the weights."""

    def left(self, buffer: Buffer, at: Expr, word: int, lanes: int) -> Expr:
        return buffer.load(at + word, lanes, stride=0)

    def add(self, sums: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
        return lefts[0] * rights[0] + sums


FLOAT = Step()


@dataclass(frozen=True)
class Portable(Step):
    """Takes each byte apart, in 32-bit lanes."""

    spare: int = 6
    centre: int = 0
    """What it subtracts from each activation."""

    def left(self, buffer: Buffer, at: Expr, word: int, lanes: int) -> Expr:
        return splat(bits_as(buffer.raw.load(at + WORD * word, WORD), "int32"), lanes)

    def add(self, sums: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
        a, w = lefts[0], bits_as(rights[0], "int32")
        return sums + reduce(
            add, (((a >> n) & 255) * ((w << 24 - n) >> 24) for n in (0, 8, 16, 24))
        )


@dataclass(frozen=True)
class Vnni(Portable):
    """AVX-512 VNNI and AVX-VNNI, which differ only in the vector's width."""

    spare: int = 1

    def add(self, sums: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
        lanes, factors = lanes_of(sums), (bits_as(one[0], "int8") for one in (lefts, rights))
        return instruction(f"x86.avx512.vpdpbusd.{32 * lanes}", "int32", lanes, sums, *factors)


@dataclass(frozen=True)
class Pairs(Portable):
    """AVX2 and AVX-512BW. It adds several words in 16 bits before it widens them.

    That is exact only for weights that `safe_words` has checked.
    """

    def add(self, sums: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
        lanes = lanes_of(sums)
        factors = (
            [bits_as(one, "int8") for one in pair] for pair in zip(lefts, rights, strict=True)
        )
        pairs = (
            instruction(f"x86.{_PMADDUBSW[lanes]}", "int16", 2 * lanes, *two) for two in factors
        )
        return sums + _widened(reduce(add, pairs), splat(tirx.const(1, "int16"), 2 * lanes))


@dataclass(frozen=True)
class Halves(Portable):
    """The same instruction sets, for any weights: it widens even and odd bytes to 16 bits first."""

    def add(self, sums: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
        a, w = bits_as(lefts[0], "int16"), bits_as(rights[0], "int16")
        eight, low = (splat(tirx.const(n, "int16"), lanes_of(a)) for n in (8, 255))
        even = _widened(a & low, (w << eight) >> eight)
        return sums + even + _widened((a >> eight) & low, w >> eight)


@dataclass(frozen=True)
class Sdot(Portable):
    """Arm's dot product. Both of its factors are signed, so it flips each activation's top bit."""

    spare: int = 2
    centre: int = 128

    def add(self, sums: Expr, lefts: Sequence[Expr], rights: Sequence[Expr]) -> Expr:
        signed = bits_as(lefts[0] ^ -0x7F7F7F80, "int8")
        return instruction(
            "aarch64.neon.sdot", "int32", 4, sums, signed, bits_as(rights[0], "int8")
        )


def _widened(a: Expr, b: Expr) -> Expr:
    lanes = lanes_of(a) // 2
    return instruction(f"x86.{_PMADDWD[lanes]}", "int32", lanes, a, b)


def integer_step(processor: Processor, columns: int, words: int) -> Portable:
    """The fastest step that is exact. `words` is what `safe_words` says of the weights."""
    if processor.lanes_for(columns) < 4:
        return Portable()
    on_x86 = Pairs(words) if words else Halves()
    return {"vnni": Vnni(), "pairs": on_x86, "sdot": Sdot(), "portable": Portable()}[processor.dot]


def safe_words(runs: NDArray[np.int8]) -> int:
    """The most words whose products can be added in 16 bits. It is 0 if not even one's can.

    `runs` is [run, depth, column], where a run is a stretch of depth that is contiguous in memory.
    """
    fitting = (n for n in _WORDS if runs.shape[1] % (WORD * n) == 0 or n == 1)
    parts = runs[:1, :64], runs  # full-range weights already fail on the first
    return next((n for n in fitting if all(pair_sums(p, n).max() <= PAIR_LIMIT for p in parts)), 0)


def pair_sums(runs: NDArray[Any], words: int) -> NDArray[Any]:
    """For each column, the largest sum of weights of one sign that meet in a 16-bit lane."""
    lanes = in_words(runs, words).reshape(-1, words, 2, 2, runs.shape[-1])
    wide = lanes.astype(np.int16) if lanes.dtype == np.int8 else lanes
    sizes, signed = np.abs(wide).sum((1, 3), wide.dtype), wide.sum((1, 3), wide.dtype)
    return np.asarray((sizes + np.abs(signed)).max((0, 1)) / 2)


def in_words(runs: NDArray[Any], words: int = 1) -> NDArray[Any]:
    """Pads each run with zero weights, to whole steps."""
    missing = -runs.shape[-2] % (WORD * words)
    return np.pad(runs, [*[(0, 0)] * (runs.ndim - 2), (0, missing), (0, 0)]) if missing else runs
