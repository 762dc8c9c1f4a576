"""This machine's first CUDA device, as the driver describes it to every runtime alike."""

import ctypes
from ctypes import byref
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Gpu:
    name: str

    def free_mb(self) -> float:
        """Creates the CUDA context first, so that it does not count as a runtime's memory."""
        context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        _call("cuDevicePrimaryCtxRetain", byref(context), _first_device())
        _call("cuCtxSetCurrent", context)
        _call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value / 1e6


@cache
def this_gpu() -> Gpu | None:
    name = ctypes.create_string_buffer(256)
    try:
        _call("cuDeviceGetName", name, len(name), _first_device())
    except OSError:  # no driver, or no device that this process may see
        return None
    return Gpu(name.value.decode())


def _first_device() -> ctypes.c_int:
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device := ctypes.c_int()), 0)
    return device


def _call(function: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments):
        raise OSError(f"CUDA's {function} failed with status {status}.")
