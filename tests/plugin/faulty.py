"""A backend that runs ONNX Runtime and then goes wrong on request."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

from infersweep.backend import Backend
from infersweep.manifest import Record
from infersweep_onnx import onnx_model


class Options(Record):
    fault: str | None = None


class Faulty(Backend):
    session = "faulty:FaultySession"
    worker = "faulty"
    libraries = ("onnxruntime",)
    options = Options

    def plan(self, request):
        fault = request.manifest.backend.options.get("fault", "")
        arguments = {"model": onnx_model(request), "fault": fault}
        return self.step("faulty:build", arguments, context={"shown_at": request.folder})


class Geared(Faulty):
    fixes_shapes = True


def build(out, *, model, fault, shown_at):
    print("chatter from the library")
    if fault == "raise":
        raise RuntimeError("the converter gave up")
    if fault == "node" and not (shown_at.parents[2] / "mended").exists():
        server = psutil.Process().parents()[1]  # above the call's supervisor
        server.parent().kill()
    if fault == "abort":
        os.abort()
    if fault == "memory":
        os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does
    if fault == "disk":
        Path("/dev/full").write_text("weights")
    if fault == "hang":
        child = subprocess.Popen(["sleep", "600"])
        (shown_at.parent / "pids").write_text(f"{os.getpid()} {child.pid}")
        child.wait()
    shutil.copytree(model, out, dirs_exist_ok=True)
    (out / "fault").write_text(fault)


class FaultySession:
    def __init__(self, folder, threads):
        from infersweep_onnxruntime.session import OnnxRuntimeSession

        self.session = OnnxRuntimeSession(folder, threads)
        self.inputs = self.session.inputs
        self.fault = (folder / "fault").read_text()
        self.calls = itertools.count()

    def run(self, inputs):
        if self.fault == "slow":
            time.sleep(0.01)
        if self.fault == "picky" and len(inputs["x"]) == 2 and next(self.calls) > 1:
            os.abort()
        start, outputs = time.perf_counter(), self.session.run(inputs)
        if self.fault.startswith("plus"):  # so many percent slower
            end = start + (time.perf_counter() - start) * (1 + int(self.fault[4:]) / 100)
            while time.perf_counter() < end:
                pass
        if self.fault == "wrong_pairs" and len(inputs["x"]) == 2:
            return {name: value + 1 for name, value in outputs.items()}
        factor = {"wrong": 1.01, "undefined": float("nan")}.get(self.fault, 1)
        return {name: value * factor for name, value in outputs.items()}
