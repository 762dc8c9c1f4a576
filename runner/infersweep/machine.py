"""This machine's CPU, and who may use it when."""

import fcntl
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import joblib

from infersweep.errors import InputError
from infersweep.serving.host import cpu_flags, cpu_info, meets

_VECTOR_SETS = ("sse4", "avx", "amx", "fma", "f16c", "asimd", "sve", "i8mm", "bf16")
# What a CPU needs for each, in the form of Facts.cpu_needs.
FULL_RANGE_INT8 = "avx512_vnni or avx_vnni or aarch64 or arm64"
HALF_PRECISION = {"bf16": "avx512_bf16 or amx_bf16 or bf16", "fp16": "avx512_fp16 or asimdhp"}
LOCK = ".lock"
_MACHINE_LOCK = Path("/tmp/infersweep-machine-lock")  # not TMPDIR: all users must agree on it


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
        return self._has(HALF_PRECISION[precision])

    def _has(self, need: str) -> bool:
        return meets({self.architecture, *self.instruction_sets}, need)


@cache
def this_cpu() -> Cpu:
    info = cpu_info()
    name = info.get("model name") or f"{platform.machine()} {info.get('CPU part', '')}"
    if "cpu family" in info:  # hypervisors give many generations one name
        name += f" (family {info['cpu family']} model {info['model']})"
    sets = sorted(flag for flag in cpu_flags() if flag.startswith(_VECTOR_SETS))
    return Cpu(name, platform.machine(), tuple(sets))


@cache
def choose_cores(threads: int | None) -> tuple[int, ...]:
    """The cores to run on, with hyperthread siblings last."""
    allowed = sorted(os.sched_getaffinity(0), key=lambda core: (_is_sibling(core), core))
    if threads and threads > len(allowed):
        raise InputError(
            f"measure.threads={threads}, but this process may use only {len(allowed)} CPUs."
        )
    return tuple(allowed[: threads or joblib.cpu_count(only_physical_cores=True)])


def _is_sibling(core: int) -> bool:
    path = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    return path.exists() and int(path.read_text().replace("-", ",").split(",")[0]) != core


@contextmanager
def using_machine(*, alone: bool) -> Iterator[None]:
    """Work shares the machine and timing has it alone, across all infersweep processes."""
    with locked(_MACHINE_LOCK, exclusive=alone, across_machines=False):
        yield


@contextmanager
def locked(
    folder: Path, *, exclusive: bool = True, wait: bool = True, across_machines: bool = True
) -> Iterator[None]:
    """Locks a folder. The kernel lets go when the process ends, however it ends.

    Without `wait`, it raises BlockingIOError if the lock is taken. NFS shares only the locks of
    files that are open for writing; a lock on the folder itself needs no such right.
    """
    mode = (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB)
    while True:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if is_new and not across_machines:  # every user of the machine takes it, whatever our umask
            with suppress(PermissionError):  # another has just made it
                folder.chmod(0o755)
        try:
            handle = (
                os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
                if across_machines
                else os.open(folder, os.O_RDONLY)
            )
        except FileNotFoundError:  # its last holder has just removed it
            continue
        try:
            fcntl.flock(handle, mode)
            if os.fstat(handle).st_nlink:  # else its last holder removed it meanwhile
                yield
                return
        finally:
            os.close(handle)
