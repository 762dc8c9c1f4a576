"""What the machine and the process offer to an artifact."""

import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from infersweep.serving.tensors import RefusedError


def cpu_info() -> dict[str, str]:
    """What Linux says of the first core."""
    path = Path("/proc/cpuinfo")
    first_core = path.read_text().partition("\n\n")[0] if path.exists() else ""
    pairs = (line.partition(":") for line in first_core.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_flags() -> set[str]:
    """The instruction sets, and the architecture's name."""
    info = cpu_info()
    return {platform.machine(), *(info.get("flags") or info.get("Features", "")).split()}


def meets(flags: set[str], need: str) -> bool:
    """A need is like `avx2`, `avx512_vnni or avx_vnni`, or `no avx512f`."""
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
    """Keeps the imports inside from loading an optional module that is slow or that clashes."""
    hide = module not in sys.modules
    if hide:
        sys.modules[module] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules[module]
