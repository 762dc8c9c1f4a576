"""device=cuda, as far as a machine without a GPU can check it."""

import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas
import pytest

from infersweep import InputError
from infersweep.base.gpu import this_gpu
from infersweep.serving.tensors import RefusedError
from infersweep_onnxruntime.session import OnnxRuntimeSession, require_provider

# A driver that shows a GPU, beside runtimes that cannot use one.
DRIVER = """
#include <string.h>
int cuInit() { return 0; }
int cuDeviceGet(int *device) { return *device = 0; }
int cuDeviceGetName(char *name) { strcpy(name, "Mock GPU"); return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = 8000000000; return 0; }
"""
no_gpu = pytest.mark.skipif(bool(this_gpu()), reason="this machine has a GPU")


@no_gpu
def test_with_no_gpu_it_is_unsupported_and_has_no_latency(sweep, models):
    both = "backend=pytorch,onnxruntime,tvm", "precision=fp32,fp16"
    results = sweep(f"model.source={models}/classifier", *both, "device=cuda")
    assert [(r.status, r.metrics.model_dump()) for r in results.values()] == [
        ("unsupported", {})
    ] * 6
    assert "no GPU" in results["onnxruntime-fp16"].reason
    assert "tvm has no device=cuda" in results["tvm"].reason


@no_gpu
@pytest.mark.real
def test_a_runtime_that_cannot_use_the_gpu_never_runs_in_its_name(
    command, tmp_path, models, cache_dir
):
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    overrides = f"model.source={models}/classifier", f"cache_dir={cache_dir}", "output_dir=out"
    done = command(tmp_path, *overrides, "device=cuda", LD_LIBRARY_PATH=str(tmp_path))
    table = pandas.read_csv(tmp_path / "out/results.csv")
    assert (done.returncode, table.latency_p50_ms.count()) == (1, 0)
    assert table.cpu.str.endswith(" with Mock GPU").all()
    assert "finds no GPU" in table.reason[0]
    assert "pip install 'onnxruntime-gpu[cuda,cudnn]'" in table.reason[1]


@no_gpu
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_provider_is_read_back(models, tmp_path):
    os.link(models / "dense.onnx", tmp_path / "model.onnx")
    with pytest.raises(RefusedError, match="would run on its CPUExecutionProvider"):
        OnnxRuntimeSession(tmp_path, 1, device="cuda")


def test_a_device_that_no_backend_has_is_refused(sweep, models):
    with pytest.raises(
        InputError, match="No backend has device=gpu; choose from: ascend, cpu, cuda"
    ):
        sweep(f"model.source={models}/classifier", "device=gpu")


def test_a_provider_that_was_given_none_of_the_work_is_refused(models):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(models / "dense.onnx", options, ["CPUExecutionProvider"])
    require_provider(session, "CPUExecutionProvider")
    session.get_providers = lambda: ["CUDAExecutionProvider"]
    with pytest.raises(RefusedError, match="would run MatMul, Relu on the CPU"):
        require_provider(session, "CUDAExecutionProvider")


@pytest.mark.real
def test_a_staged_call_runs_the_model_on_what_was_staged(sweep, models, tmp_path):
    sweep(f"model.source={models}/classifier")
    session = OnnxRuntimeSession(tmp_path / "out/onnxruntime/convert", 1)
    session.staged(dict.fromkeys(session.inputs, np.ones((1, 4), np.int64)))()
    with pytest.raises(RuntimeError, match="out of data bounds"):
        session.staged(dict.fromkeys(session.inputs, np.full((1, 4), 999)))()
    script = """
import sys, pathlib, numpy
from infersweep_pytorch.training import PyTorchTrainer
trainer = PyTorchTrainer(pathlib.Path(sys.argv[1]), 1)
batch = dict.fromkeys(trainer.inputs, numpy.ones((1, 4), int)) | {"labels": numpy.ones(1, int)}
other = PyTorchTrainer(pathlib.Path(sys.argv[1]), 1)
trainer.staged(batch)()
first, second = (other.run(batch)["loss"] for _ in range(2))
assert trainer.run(batch)["loss"] == second != first
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "out/pytorch/convert"], check=True)


@pytest.mark.skipif(not this_gpu(), reason="this machine has no GPU")
def test_on_a_gpu(sweep, models):
    both = "backend=pytorch,onnxruntime", "precision=fp32,fp16"
    for result in sweep(f"model.source={models}/classifier", *both, "device=cuda").values():
        assert result.status == "ok", result.reason
        assert result.metrics["output_cosine"] > 0.999
        assert result.metrics["peak_device_memory_mb"] > 0
