"""Reads the CPUs, cgroup limits and instruction sets that this process has."""

import math
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from .tensors import RefusedError

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def allowed_cpus() -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The CPUs that this process may use: one per physical core, and their SMT siblings."""
    cpus, firsts = sorted(os.sched_getaffinity(0)), dict[object, int]()
    for cpu in cpus:
        siblings = _CPUS / f"cpu{cpu}/topology/thread_siblings_list"
        firsts.setdefault(siblings.read_text() if siblings.exists() else cpu, cpu)
    return tuple(firsts.values()), tuple(cpu for cpu in cpus if cpu not in firsts.values())


def usable_cpus() -> int:
    """How many CPUs this process can keep busy, within its affinity and its container's quota."""
    quotas = cgroup_values("cpu", "cpu.max", "cpu.cfs_quota_us cpu.cfs_period_us")
    shares = [int(quota) / int(period) for quota, period in quotas if quota.isdigit()]
    return max(1, math.floor(min([len(os.sched_getaffinity(0)), *shares])))


def cgroup_values(controller: str, file: str, old_files: str) -> Iterator[list[str]]:
    """Yields a limit's fields for this process's cgroup and each ancestor.

    `file` is the limit's file in cgroup v2, and `old_files` names those in v1.
    """
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        leaf, names = Path(group.lstrip("/")), old_files.split() if controllers else [file]
        for level in (leaf, *leaf.parents):
            with suppress(OSError):  # a container sees only the levels from its own down
                folder = _CGROUPS / controllers / level
                yield " ".join((folder / name).read_text() for name in names).split()


def cpu_info() -> dict[str, str]:
    """The first core's entry in /proc/cpuinfo."""
    path = Path("/proc/cpuinfo")
    first_core = path.read_text().partition("\n\n")[0] if path.exists() else ""
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_flags() -> set[str]:
    """The instruction sets, and the architecture's name."""
    info = cpu_info()
    return {platform.machine(), *(info.get("flags") or info.get("Features", "")).split()}


def meets(flags: set[str], need: str) -> bool:
    """Whether the flags meet a need such as `avx2`, `avx512_vnni or avx_vnni`, or `no avx512f`."""
    return flags.isdisjoint(need.removeprefix("no ").split(" or ")) == need.startswith("no ")


def require_cpu(needs: Iterable[str]) -> None:
    flags = cpu_flags()
    if unmet := [need for need in needs if not meets(flags, need)]:
        raise RefusedError(
            f"This model needs a CPU with {'; '.join(unmet)}. On this one it would crash or give "
            "wrong answers. Run it on such a CPU, or sweep again on this one."
        )


@contextmanager
def hiding(module: str) -> Iterator[None]:
    """Makes an optional module look missing inside the block, because it is slow or clashes."""
    hide = module not in sys.modules
    if hide:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules[module]


def import_torchvision() -> None:
    """Imports torchvision, if it is installed, before Transformers or timm does.

    PyPI's build fails to import beside a CPU build of torch, since its own operators do not load.
    Nothing here calls them, so it is enough to declare the two that its import asks for.
    """
    if not (find_spec("torch") and find_spec("torchvision")):
        return
    try:
        import_module("torchvision")
    except RuntimeError:
        for name in "nms", "qnms":
            schema = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            import_module("torch").library.define(f"torchvision::{name}", schema)
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        import_module("torchvision")
