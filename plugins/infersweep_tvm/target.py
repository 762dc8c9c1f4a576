"""The CPU that kernels are written for."""

from dataclasses import dataclass
from typing import Any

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


@dataclass(frozen=True)
class Processor:
    """The CPU properties that schedules depend on."""

    lanes: int
    registers: int
    threads: int

    def lanes_for(self, extent: int) -> int:
        """The widest power-of-two vector that fits. Other widths are many times slower."""
        return min(self.lanes, 1 << (extent.bit_length() - 1))


def llvm_target(mcpu: str | None = None, triple: str | None = None) -> Any:
    codegen = tvm.target.codegen
    settings = {"kind": "llvm", "mtriple": triple or codegen.llvm_get_system_triple()}
    known = [str(name) for name in codegen.llvm_get_cpu_archlist(tvm.target.Target(settings))]
    if mcpu and mcpu not in known:
        raise UnsupportedError(
            f"LLVM has no CPU {mcpu} for this architecture. {suggest(mcpu, known)}"
        )
    return tvm.target.Target(settings | {"mcpu": mcpu or codegen.llvm_get_system_cpu()})


def instruction_sets(target: Any) -> list[str]:
    features = {str(name) for name in tvm.target.codegen.llvm_get_cpu_features(target)}
    return sorted(linux for llvm, linux in _INSTRUCTION_SETS.items() if llvm in features)


def runnable_target(mcpu: str | None, cpu: Cpu) -> Any:
    """A target that this CPU can run.

    Hypervisors hide instruction sets, so the CPU's model name alone is no guarantee.
    """
    target = llvm_target(mcpu)
    missing = [name for name in instruction_sets(target) if name not in cpu.instruction_sets]
    if missing and mcpu:
        raise UnsupportedError(
            f"Code for {mcpu} needs {', '.join(missing)}, which this CPU lacks. Leave out "
            "backend.mcpu, or sweep on such a CPU."
        )
    if missing:
        levels = (
            ("x86-64-v4", "x86-64-v3", "x86-64") if cpu.architecture == "x86_64" else ["generic"]
        )
        targets = map(llvm_target, levels)
        return next(t for t in targets if set(instruction_sets(t)) <= set(cpu.instruction_sets))
    return target


def processor_of(target: Any, threads: int) -> Processor:
    sets = instruction_sets(target)
    if "avx512f" in sets:
        return Processor(lanes=16, registers=32, threads=threads)
    if "avx" in sets:
        return Processor(lanes=8, registers=16, threads=threads)
    is_arm = str(target.attrs["mtriple"]).startswith("aarch64")
    return Processor(lanes=4, registers=32 if is_arm else 16, threads=threads)
