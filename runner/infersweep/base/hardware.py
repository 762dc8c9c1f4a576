"""This machine's CPU, cores and memory."""

import os
import platform
from dataclasses import dataclass
from functools import cache

from infersweep.errors import InputError
from infersweep.serving import host

_VECTOR_SETS = ("sse4", "avx", "amx", "fma", "f16c", "asimd", "sve", "i8mm", "bf16")
# What a CPU needs for each, in the form of Facts.cpu_needs.
FULL_RANGE_INT8 = "avx512_vnni or avx_vnni or aarch64 or arm64"
_HALF_PRECISION = {"bf16": "avx512_bf16 or amx_bf16 or bf16", "fp16": "avx512_fp16 or asimdhp"}


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    instruction_sets: tuple[str, ...]

    @property
    def saturates_int8(self) -> bool:
        """Without VNNI, x86 adds pairs of int8 products in 16 bits, which full range overflows."""
        return not self._has(FULL_RANGE_INT8)

    def computes_in(self, precision: str) -> bool:
        return self._has(self.need_for(precision))

    @staticmethod
    def need_for(precision: str) -> str:
        """The instruction sets that computing in fp16 or bf16 needs, for `Facts.cpu_needs`."""
        return _HALF_PRECISION[precision]

    def _has(self, need: str) -> bool:
        return host.meets({self.architecture, *self.instruction_sets}, need)


@cache
def this_cpu() -> Cpu:
    info = host.cpu_info()
    name = info.get("model name") or f"{platform.machine()} {info.get('CPU part', '')}"
    if "cpu family" in info:  # hypervisors give many generations one name
        name += f" (family {info['cpu family']} model {info['model']})"
    sets = sorted(flag for flag in host.cpu_flags() if flag.startswith(_VECTOR_SETS))
    return Cpu(name, platform.machine(), tuple(sets))


@cache
def choose_cores(threads: int | None) -> tuple[int, ...]:
    """The cores to run on, with hyperthread siblings last."""
    firsts, siblings = host.allowed_cpus()
    if threads and threads > (most := len(firsts + siblings)):
        raise InputError(f"measure.threads={threads}, but this process may use only {most} CPUs.")
    return (firsts + siblings)[: threads or min(len(firsts), host.usable_cpus())]


def usable_memory() -> float:
    """In bytes, within the limit of the process's container or Slurm job."""
    limits = host.cgroup_values("memory", "memory.max", "memory.limit_in_bytes")
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(limit) for limit, *_ in limits if limit.isdigit())])
