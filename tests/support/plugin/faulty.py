"""A backend that runs ONNX Runtime and then goes wrong on request."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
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
        if self.fault == "wrong_past_16" and inputs["input_ids"].shape[1] > 16:
            return {name: -value for name, value in outputs.items()}
        factor = {"wrong": 1.01, "undefined": float("nan")}.get(self.fault, 1)
        return {name: value * factor for name, value in outputs.items()}


class Damaged(Faulty):
    """Its `fault` is KIND_SEED. With precision=fp16 it passes for a lossy variant."""

    session = "faulty:DamagedSession"
    supports = {"precision": ["fp32", "fp16"]}


class DamagedSession(FaultySession):
    def run(self, inputs):
        outputs, (kind, _, seed) = self.session.run(inputs), self.fault.partition("_")
        floats = [name for name, array in outputs.items() if array.dtype.kind == "f"]
        target = outputs[floats[int(seed) % len(floats)]]
        if kind == "zero":  # of a span's logits, the whole output is the one channel
            target[..., slice(None) if "start" in outputs else int(seed) % target.shape[-1]] = 0
        elif kind == "swap" and len(floats) > 1:
            outputs[floats[0]], outputs[floats[1]] = outputs[floats[1]], outputs[floats[0]]
        elif kind == "swap":
            target[:] = np.roll(target, 1 + int(seed) % 2, -1)
        elif kind == "shift":
            outputs["ids"][..., int(seed) % 2] += 1
        elif kind == "rare":  # the last class
            target[..., -1] = target.min() - 1
        elif kind == "long" and _is_long_example(inputs):
            target[:] = np.random.default_rng(int(seed)).standard_normal(target.shape) - target
        return outputs


def _is_long_example(inputs):
    """No generated input is one, nor is the first example."""
    if "input_ids" not in inputs:
        return inputs["x"].shape[1] > 4
    ids = inputs["input_ids"][0]
    return len(ids) > 20 and (ids[0], ids[-1]) == (2, 3)  # [CLS] and [SEP]
