"""Twelve DistilBERT jobs on ONNX Runtime, two timed seconds each, from a local folder.

python benchmarks/sweep_against_optimum_benchmark.py PEER_ENVIRONMENT   # made if it is missing
"""

import os
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import snapshot_download

from infersweep.base.hardware import this_cpu

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
STALE_IMPORT = "from optimum.pipelines import ORT_SUPPORTED_TASKS"
MENDED = """from optimum.onnxruntime import ORTModelForSequenceClassification as Classifier
ORT_SUPPORTED_TASKS = {"text-classification": {"class": (Classifier,)}}"""
PEER_CONFIG = """
defaults: [benchmark, scenario: inference, launcher: inline, backend: onnxruntime, _self_]
name: distilbert
backend:
  model: ${oc.env:MODEL_FOLDER}
  task: text-classification
  library: transformers
  device: cpu
  export: true
  auto_quantization_config: {is_static: false, per_channel: false}
scenario:
  latency: true
  memory: false
  duration: 2
  input_shapes: {batch_size: 1, sequence_length: 16}
hydra:
  job: {chdir: true}  # else it takes each job for the one before, and skips it
  sweeper:
    params:
      backend.auto_quantization: null,avx2,arm64
      scenario.input_shapes.sequence_length: 16,64,128,256
"""


def install_peer(home: Path) -> None:
    venv.create(home, with_pip=True)
    constraints = Path(__file__).parent.parent / "constraints.txt"
    packages = "optimum-benchmark==0.6.0", "torch", "optimum-onnx", "onnxruntime"
    subprocess.run([home / "bin/pip", "install", "-qc", constraints, *packages], check=True)
    # It imports a name that Optimum has dropped.
    (backend,) = home.glob("lib/*/site-packages/optimum_benchmark/backends/onnxruntime/utils.py")
    backend.write_text(backend.read_text().replace(STALE_IMPORT, MENDED))


def seconds(command: list[object], folder: str) -> float:
    start = time.monotonic()
    subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=sys.stderr)
    return time.monotonic() - start


def main(peer: Path) -> None:
    if not peer.exists():
        install_peer(peer)
    with TemporaryDirectory() as scratch:
        patterns = ["model.safetensors", "config.json", "tokenizer_config.json", "vocab.txt"]
        model = shutil.copytree(
            snapshot_download(MODEL, allow_patterns=patterns), f"{scratch}/model"
        )
        os.environ["MODEL_FOLDER"] = model
        Path(scratch, "peer.yaml").write_text(PEER_CONFIG)
        theirs = [
            peer / "bin/optimum-benchmark",
            "-m",
            "--config-dir",
            scratch,
            "--config-name",
            "peer",
        ]
        ours = [
            *(sys.executable, "-m", "infersweep", f"model.source={model}", "baseline=onnxruntime"),
            *("quantization=none,avx2,arm64", "quantization.per_channel=false"),
            *("input_shape=1x16,1x64,1x128,1x256", "measure.seconds=2", "cache_dir=cache"),
        ]
        peers, cold, warm = (seconds(command, scratch) for command in (theirs, ours, ours))
    print(f"optimum-benchmark, inline launcher: {peers:.1f} s")
    print(f"infersweep, cold cache: {cold:.1f} s, {peers / cold:.2f} times as fast")
    print(f"infersweep, warm cache: {warm:.1f} s, {warm / 24:.2f} times its 24 timed seconds")
    print(this_cpu().name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
