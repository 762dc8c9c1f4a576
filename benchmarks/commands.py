"""The wall time of each command and Python call, on a small input and a large one.

python benchmarks/commands.py
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from infersweep.base.hardware import this_cpu

DATA = Path(os.environ["INFERSWEEP_TEST_DATA"])
MNIST, LARGE = DATA / "onnx/mnist-8/model.onnx", "large/onnxruntime/convert/model.onnx"
BRIEF = "measure.iterations=4", "measure.rounds=2", "measure.warmup=0", "baseline=onnxruntime"
SWEEPS = {
    "small": [f"model.source={MNIST}", *BRIEF],
    "large": ["model=roberta_squad2", "input_shape=1x128", *BRIEF],
    "many": [
        *(f"model.source={DATA}/onnx/paddleocr-cls/ch_ppocr_mobile_v2.0_cls_infer.onnx", *BRIEF),
        "input_shape=" + ",".join(f"1x3x48x{width}" for width in range(32, 832, 16)),
        "optimization=none,O1,all,exact",
    ],
}
QUESTION = "Where is the tower?", "The Eiffel Tower is in Paris."


def seconds(words, repeats=3):
    """`{}` in a word is a name that has not been used."""
    times = []
    for _ in range(repeats):
        fresh = [str(word).replace("{}", f"new{time.monotonic_ns()}") for word in words]
        start = time.monotonic()
        done = subprocess.run([sys.executable, *fresh], capture_output=True)
        assert not done.returncode or b"inconclusive" in done.stdout, done  # two rounds are noisy
        times.append(time.monotonic() - start)
        for folder in Path().glob("new*"):
            shutil.rmtree(folder)
    return median(times)


def command(*words):
    return ["-m", "infersweep", *words]


def python(code):
    return ["-c", f"import infersweep; {code}"]


def main():
    np.savez("digit.npz", Input3=np.zeros((1, 1, 28, 28), np.float32))
    for name, overrides in SWEEPS.items():
        cold = seconds(command(*overrides, f"output_dir={name}"), repeats=1)
        print(f"sweep {name}, cold cache: {cold:.1f} s", flush=True)
    cases = {
        "--help": [command("--help")],
        "sweep": [command(*SWEEPS[name], "output_dir={}") for name in SWEEPS],
        "sweep, already finished": [command(*SWEEPS[n], f"output_dir={n}") for n in SWEEPS],
        "inspect": [command("inspect", MNIST), command("inspect", LARGE)],
        "predict": [
            command("predict", "small", "digit.npz"),
            command("predict", "large", QUESTION[0], "--context", QUESTION[1]),
        ],
        "export": [command("export", name, "{}") for name in ("small", "large")],
        "report": [command("report", name) for name in SWEEPS],
        "compare": [command("compare", name, name) for name in SWEEPS],
        "cache list": [command("cache", "list")],
        "infersweep.sweep": [python(f"infersweep.sweep({SWEEPS['small']})")],
        "infersweep.inspect": [python(f"infersweep.inspect('{name}')") for name in (MNIST, LARGE)],
        "infersweep.load and a call": [
            python("infersweep.load('small')('digit.npz')"),
            python(f"infersweep.load('large')(*{QUESTION})"),
        ],
    }
    for name, own in cases.items():
        print(f"{name}: {', '.join(f'{seconds(words):.2f}' for words in own)} s", flush=True)
    print(this_cpu().name)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        os.environ["XDG_CACHE_HOME"] = scratch
        os.chdir(scratch)
        main()
