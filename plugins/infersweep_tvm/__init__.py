"""TVM on the local CPU: ONNX through Relax, with our own kernels."""

import os
import shutil

from infersweep.backend import Backend, Request
from infersweep.errors import UnsupportedError
from infersweep.manifest import Record
from infersweep.steps import Step
from infersweep_onnx import static_model


class TvmOptions(Record):
    mcpu: str | None = None
    """The CPU to compile for, by LLVM's name. Default: this one."""


class Tvm(Backend):
    session = "infersweep_tvm.session:TvmSession"
    worker = "tvm"
    libraries = ("apache-tvm", "apache-tvm-ffi")
    extra = "tvm"
    options = TvmOptions

    def plan(self, request: Request) -> Step:
        _require_compiler()
        arguments = {
            "model": static_model(request),
            "mcpu": request.manifest.backend.options.get("mcpu"),
            "cpu": request.cpu,
            "threads": len(request.cores),
        }
        return self.step("infersweep_tvm.build:compile_model", arguments)


def _require_compiler() -> None:
    """Looks where TVM will."""
    chosen = os.environ.get("CXX") or os.environ.get("CC")
    if not any(
        map(shutil.which, [chosen] if chosen else ["g++", "gcc", "clang++", "clang", "c++", "cc"])
    ):
        raise UnsupportedError(
            f"TVM links its kernels with a C compiler, and {chosen or 'none'} "
            f"{'is not' if chosen else 'is'} on PATH. Install one: `apt install build-essential`, "
            "`dnf install gcc-c++` or `conda install cxx-compiler`."
        )
