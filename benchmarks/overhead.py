"""What infersweep adds to the work itself.

python benchmarks/overhead.py [PART...]    # backends scoring planning loop
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

import infersweep
from infersweep.backend.targets import Target
from infersweep.base.hardware import choose_cores, this_cpu
from infersweep.compose.manifests import compose
from infersweep.plan.expansion import plan
from infersweep.serving.timing import time_calls

DATA = Path(os.environ["INFERSWEEP_TEST_DATA"])
THREADS = len(choose_cores(None))
FEED = {"input_ids": np.arange(1000, 1128)[None], "attention_mask": np.ones((1, 128), np.int64)}


def sweep(*overrides: str):
    return infersweep.sweep([*overrides, "mlflow.tracking_uri=sqlite:///mlflow.db"])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def plain_call(backend: str, folder: str) -> Callable[[], object]:
    """Each runtime's own API, as its documentation shows it."""
    if backend == "pytorch":
        import torch
        from transformers import AutoModelForSequenceClassification

        model = AutoModelForSequenceClassification.from_pretrained(folder)
        tensors = {name: torch.from_numpy(array) for name, array in FEED.items()}
        return torch.inference_mode()(lambda: model(**tensors))
    if backend == "onnxruntime":
        import onnxruntime

        session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
        return lambda: session.run(None, FEED)
    if backend == "openvino":
        from infersweep_openvino.session import openvino  # with its telemetry off

        model = openvino.Core().read_model(f"{folder}/model.xml")
        model.reshape(dict.fromkeys(FEED, (1, 128)))
        hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.compile_model(model, "CPU", hints).create_infer_request()
        return lambda: request.infer(FEED)
    from infersweep_tvm.session import TvmSession

    session = TvmSession(Path(folder), THREADS)
    session.run(FEED)
    return session.machine["run0"]


def plain_loop(backend: str, folder: str) -> None:
    call = plain_call(backend, folder)
    time_calls(call, 0.3, 3)
    print(median(time_calls(call, 1, 5)) * 1e3)


def backends() -> None:
    for job in sweep("experiment=backends", "output_dir=backends").itertuples():
        command = [
            sys.executable,
            __file__,
            "plain_loop",
            job.backend,
            f"backends/{job.job}/convert",
        ]
        plain = median(float(subprocess.check_output(command)) for _ in range(3))
        ours = job.latency_p50_ms
        print(f"{job.backend}: {ours:.1f} ms, plain loop {plain:.1f} ms, ratio {ours / plain:.2f}")


def scoring() -> None:
    from infersweep.bench.sessions import score
    from infersweep.manifest import Dataset, Model
    from infersweep.model.resolution import resolve_source
    from infersweep.tasks import task_for
    from infersweep_onnxruntime.session import OnnxRuntimeSession

    table = sweep("model=distilbert_sst2", "baseline=onnxruntime", "output_dir=scoring")
    model = Model(source="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    task, folder = task_for(resolve_source(model), model), Path(f"scoring/{table.job[0]}/convert")
    examples = task.read(Dataset(path=f"{DATA}/sst2/dev.tsv"))
    setup = task.setup(task.gears({})[0], (), batch=1)
    task.open(setup)  # imports are no part of either side

    def plain() -> None:
        session, tokenizer = (
            OnnxRuntimeSession(folder, THREADS),
            task.open(setup).tokenizer,
        )
        for (text,) in examples.inputs:
            session.session.run(None, dict(tokenizer(text, return_tensors="np")))[0].argmax()

    def ours() -> None:
        session = f"{OnnxRuntimeSession.__module__}:{OnnxRuntimeSession.__name__}"
        target = Target(session, "cpu", choose_cores(None), this_cpu(), None, (), {})
        score(Path(), artifact=folder, target=target, task=task, setup=setup, examples=examples)

    theirs, own = (
        min(column)
        for column in zip(*((seconds(plain), seconds(ours)) for _ in range(2)), strict=True)
    )
    print(f"Scoring SST-2 dev: {own:.1f} s, plain loop {theirs:.1f} s, ratio {own / theirs:.2f}")


def planning() -> None:
    for count in (200, 2000):
        overrides = [
            "model=distilbert_sst2",
            f"input_shape={','.join(f'{n}x16' for n in range(1, count // 4 + 1))}",
        ]
        overrides += ["backend=onnxruntime,tvm", "quantization=none,dynamic_int8"]
        start = time.perf_counter()
        manifests = compose(overrides, Path("planned"))
        composing = time.perf_counter() - start
        planned = seconds(partial(plan, manifests))
        print(f"{count} jobs: composing {composing:.1f} s, planning {planned:.2f} s")


def loop() -> None:
    samples = time_calls(lambda: None, 0.5, 1)
    print(f"The timing loop adds {median(samples) * 1e6:.2f} µs to a call")


if __name__ == "__main__":
    if sys.argv[1:2] == ["plain_loop"]:
        plain_loop(*sys.argv[2:])
    else:
        with TemporaryDirectory() as scratch:
            os.chdir(scratch)
            for part in sys.argv[1:] or ("backends", "scoring", "planning", "loop"):
                globals()[part]()
        print(this_cpu().name)
