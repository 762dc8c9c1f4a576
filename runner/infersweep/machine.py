"""This machine's CPU, and who may use it when."""

import fcntl
import os
import platform
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import joblib

from infersweep.errors import InputError

_VECTOR_SETS = ("sse4", "avx", "amx", "fma", "f16c", "asimd", "sve", "i8mm", "bf16")
_MACHINE_LOCK = Path("/tmp/infersweep-machine-lock")  # not TMPDIR: all users must agree on it


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    instruction_sets: tuple[str, ...]

    @property
    def saturates_int8(self) -> bool:
        """Without VNNI, x86 adds pairs of int8 products in 16 bits, which full range overflows."""
        has_vnni = {"avx512_vnni", "avx_vnni"} & set(self.instruction_sets)
        return self.architecture == "x86_64" and not has_vnni


@cache
def this_cpu() -> Cpu:
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    pairs = (line.partition(":") for line in first_core.splitlines())
    info = {key.strip(): value.strip() for key, _, value in pairs}
    flags = (info.get("flags") or info.get("Features", "")).split()
    name = info.get("model name") or f"{platform.machine()} {info.get('CPU part', '')}"
    if "cpu family" in info:  # hypervisors give many generations one name
        name += f" (family {info['cpu family']} model {info['model']})"
    sets = sorted(flag for flag in flags if flag.startswith(_VECTOR_SETS))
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


def pin_threads(cores: Sequence[int]) -> None:
    """Gives each thread of a runtime's pool a core, and leaves the first core to the caller.

    The caller itself stays free: a thread that it starts later would inherit a single core.
    """
    ids = sorted(int(task.name) for task in Path("/proc/self/task").iterdir())
    spare = cores[1:] or cores
    for index, thread in enumerate(id_ for id_ in ids if id_ != threading.get_native_id()):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread, {spare[index % len(spare)]})


@contextmanager
def using_machine(*, alone: bool) -> Iterator[None]:
    """Work shares the machine and timing has it alone, across all infersweep processes."""
    with locked(_MACHINE_LOCK, exclusive=alone):
        yield


@contextmanager
def locked(folder: Path, *, exclusive: bool = True) -> Iterator[None]:
    """Locks a folder. The kernel lets go when the process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        os.close(handle)
