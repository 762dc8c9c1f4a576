"""The CPU that kernels are written for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from infersweep.backend import Cpu
from infersweep.errors import UnsupportedError, suggest
from infersweep_tvm.library import tvm

# LLVM's names for what generated code may use, with Linux's names for the same.
_INSTRUCTION_SETS = {
    **{name: name for name in ("avx", "avx2", "fma", "fma4", "sve", "sve2")},
    **{f"avx512{part}": f"avx512{part}" for part in ("f", "bw", "dq", "vl", "vbmi", "er")},
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
}
_DOT_PRODUCTS = {"avx512vnni": "avx512_vnni", "avxvnni": "avx_vnni", "dotprod": "asimddp"}
"""The same for the instructions that only int8 kernels use."""


@dataclass(frozen=True)
class Processor:
    """The CPU properties that schedules depend on."""

    lanes: int
    registers: int
    threads: int
    dot: Literal["vnni", "pairs", "sdot", "portable"] = "portable"
    """How it multiplies bytes. `pairs` is x86 without VNNI, which adds two products in 16 bits."""

    def lanes_for(self, extent: int) -> int:
        """The widest power-of-two vector that fits. Other widths are many times slower."""
        return min(self.lanes, 1 << (extent.bit_length() - 1))


def llvm_target(
    mcpu: str | None = None, triple: str | None = None, features: Sequence[str] = ()
) -> Any:
    codegen = tvm.target.codegen
    settings = {"kind": "llvm", "mtriple": triple or codegen.llvm_get_system_triple()}
    known = [str(name) for name in codegen.llvm_get_cpu_archlist(tvm.target.Target(settings))]
    if mcpu and mcpu not in known:
        raise UnsupportedError(
            f"LLVM has no CPU {mcpu} for this architecture. {suggest(mcpu, known)}"
        )
    chosen = {"mcpu": mcpu or codegen.llvm_get_system_cpu(), "mattr": list(features)}
    return tvm.target.Target(settings | chosen)


def instruction_sets(target: Any, with_int8: bool = False) -> list[str]:
    features = {str(name) for name in tvm.target.codegen.llvm_get_cpu_features(target)}
    known = _INSTRUCTION_SETS | (_DOT_PRODUCTS if with_int8 else {})
    return sorted(linux for llvm, linux in known.items() if llvm in features)


def runnable_target(mcpu: str | None, cpu: Cpu) -> Any:
    """A target that this CPU can run.

    Hypervisors hide instruction sets, so the CPU's model name alone is no guarantee.
    """
    has = set(cpu.instruction_sets)
    if mcpu:
        require_sets(instruction_sets(target := llvm_target(mcpu)), mcpu, cpu)
        return target
    is_x86 = cpu.architecture == "x86_64"
    levels = [None, *(("x86-64-v4", "x86-64-v3", "x86-64") if is_x86 else ["generic"])]
    name = next(one for one in levels if {*instruction_sets(llvm_target(one))} <= has)
    dots = (pair for pair in _DOT_PRODUCTS.items() if pair[0].startswith("avx") == is_x86)
    return llvm_target(name, features=["-+"[linux in has] + llvm for llvm, linux in dots])


def require_sets(needed: Sequence[str], mcpu: str | None, cpu: Cpu) -> None:
    if missing := [name for name in needed if name not in cpu.instruction_sets]:
        raise UnsupportedError(
            f"Code for {mcpu} needs {', '.join(missing)}, which this CPU lacks. Leave out "
            "backend.mcpu, or sweep on such a CPU."
        )


def processor_of(target: Any, threads: int) -> Processor:
    sets = instruction_sets(target, with_int8=True)
    if "avx512f" in sets:
        without: Literal["pairs", "portable"] = "pairs" if "avx512bw" in sets else "portable"
        return Processor(16, 32, threads, "vnni" if "avx512_vnni" in sets else without)
    if "avx2" in sets:
        return Processor(8, 16, threads, "vnni" if "avx_vnni" in sets else "pairs")
    if "avx" in sets:
        return Processor(8, 16, threads)
    is_arm = str(target.attrs["mtriple"]).startswith("aarch64")
    return Processor(4, 32 if is_arm else 16, threads, "sdot" if "asimddp" in sets else "portable")
