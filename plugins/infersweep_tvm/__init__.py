"""TVM on the local CPU: ONNX through Relax, with custom kernels."""

import os
import shutil
from dataclasses import replace
from typing import ClassVar

from infersweep.backend import Backend, Options, Request
from infersweep.backend.recipes import DYNAMIC_INT8, STATIC_INT8
from infersweep.cache import search_folder
from infersweep.errors import UnsupportedError
from infersweep.steps import Step
from infersweep_onnx import exact_model, static_model, statistics
from infersweep_tvm.machine import Machine
from infersweep_tvm.tuning.records import RECORDS, read_trials


class TvmOptions(Options):
    mcpu: str | None = None
    """the CPU to compile for, by LLVM's name; default: this one"""


class Tvm(Backend):
    session = "infersweep_tvm.session:TvmSession"
    profiler = "infersweep_tvm.profiling:profile"
    worker = "tvm"
    libraries = ("apache-tvm", "apache-tvm-ffi", "xgboost-cpu")
    runtime = ("apache-tvm", "apache-tvm-ffi")
    extra = "tvm"
    fixes_shapes = True
    options = TvmOptions
    tunes = True
    recipes = (
        replace(DYNAMIC_INT8, fields=("keep_float",), may_calibrate=True),
        replace(STATIC_INT8, fields=("keep_float",)),
    )
    # TVM always applies the `exact` rewrites.
    supports: ClassVar = {"optimization": ["none", "exact"]}

    def plan(self, request: Request) -> Step:
        _require_compiler()
        manifest, tuning = request.manifest, request.manifest.tuning
        mcpu = manifest.backend.options.get("mcpu")
        machine = Machine(cpu=request.cpu.name, mcpu=mcpu, threads=len(request.cores))
        model = self._quantized(request) if manifest.quantization.name != "none" else None
        gears = {
            f"gear{n}": static_model(request, gear, model) for n, gear in enumerate(request.gears)
        }
        arguments = {"machine": machine, "cpu": request.cpu, **gears}
        untuned = self.step("infersweep_tvm.build:compile_model", arguments)
        if not tuning.wanted:
            return untuned
        from infersweep.bench.search import Evaluator  # lazy: --help need not load SciPy

        given = read_trials(tuning.records) if tuning.records else []
        settings = tuning.replace(records=None)  # the cache key has their content, not their path
        journal = search_folder(manifest.cache_dir, untuned, given, settings.replace(trials=0))
        return self.step(
            "infersweep_tvm.tuning.step:tune",
            arguments | {"untuned": untuned, "given": given, "settings": settings},
            search=True,
            context={
                "evaluator": Evaluator.of(request),
                "shapes": request.gears,
                "journal": journal / RECORDS,
                "shown_at": request.folder,
            },
        )

    def _quantized(self, request: Request) -> Step:
        quantization = request.manifest.quantization
        arguments: dict[str, object] = {
            "model": exact_model(request),
            "statistics": statistics(request),
            "keep_float": quantization.keep_float or (),
            "mcpu": request.manifest.backend.options.get("mcpu"),
            "cpu": request.cpu,
        }
        if quantization.name == STATIC_INT8.name:
            from infersweep.bench.search import Evaluator  # lazy: --help need not load SciPy

            arguments |= {"calibration": request.calibration, "evaluator": Evaluator.of(request)}
        return self.step(
            "infersweep_tvm.quantization.step:quantize",
            arguments,
            code=("infersweep", "infersweep_onnx"),
        )


def _require_compiler() -> None:
    """Looks for a compiler in the places where TVM looks."""
    chosen = os.environ.get("CXX") or os.environ.get("CC")
    if not any(
        map(shutil.which, [chosen] if chosen else ["g++", "gcc", "clang++", "clang", "c++", "cc"])
    ):
        raise UnsupportedError(
            f"TVM links its kernels with a C compiler, and {chosen or 'none'} "
            f"{'is not' if chosen else 'is'} on PATH. Install one: `apt install build-essential`, "
            "`dnf install gcc-c++` or `conda install cxx-compiler`."
        )
