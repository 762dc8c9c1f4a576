"""TVM's int8 beside ONNX Runtime's and OpenVINO's: untuned, the same pinned threads, in one sweep.

python benchmarks/int8_against_peers.py [ROW...]

A peer's figure is its fastest recipe that meets the goal, or its fastest int8 if none does.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas

import infersweep

DATA = Path(os.environ["INFERSWEEP_TEST_DATA"])


def data(scored: str, calibration: str) -> list[str]:
    return [f"dataset.path={DATA / scored}", f"calibration.path={DATA / calibration}"]


SST2 = ["model=distilbert_sst2", *data("sst2/dev.tsv", "sst2/train_500.tsv")]
IMAGENET = [*data("imagenet/val.csv", "imagenet/calibration"), "dataset.limit=200"]
SQUAD = data("squad/dev_300.json", "squad/calibration_200.json")
STS = [*data("stsb/stsb-en-dev.csv", "sst2/train_500.tsv"), "input_shape=1x128"]
NORMALISED = "mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]"
IMAGE = f"model.image={{size: 224, crop: 0.875, interpolation: bicubic, {NORMALISED}}}"
MOBILENET = [f"model.source={DATA}/onnx/mobilenetv3-small/model.onnx", IMAGE]
# The peers get the exact rewrites, which TVM always applies.
DYNAMIC = ["backend=onnxruntime,tvm", "quantization=dynamic_int8", "optimization=exact"]
EVERY = ["backend=onnxruntime,openvino,tvm", "quantization=dynamic_int8,static_int8", DYNAMIC[-1]]
ROBERTA = ["model=roberta_squad2", "input_shape=1x256", "goal.min_retention=0.996"]
ROWS = {
    "distilbert": [*SST2, "input_shape=1x128", *EVERY],
    "sentences": [*SST2, "experiment=best"],
    "roberta": [*ROBERTA, *SQUAD, *EVERY],
    "vit": ["model.source=google/vit-base-patch16-224", *IMAGENET, *EVERY],
    "minilm": ["model=minilm", *STS, *EVERY],
    "resnet50": ["model=resnet50", *IMAGENET, *EVERY],
    "mobilenetv3": [*MOBILENET, "model.task=image-classification", *IMAGENET, *EVERY],
    "shapes": ["model=distilbert_sst2", "input_shape=1x7,1x77,1x384,8x128", *DYNAMIC],
    "mpnet": ["model.source=sentence-transformers/all-mpnet-base-v2", *DYNAMIC],
    "dinov2": ["model.source=facebook/dinov2-small", *DYNAMIC],
}


def best(jobs: pandas.DataFrame, backend: str) -> pandas.Series | None:
    own = jobs[(jobs.backend == backend) & (jobs.quantization != "none") & (jobs.status == "ok")]
    own = own[own.meets_goal] if own.meets_goal.any() else own
    return own.loc[own.speedup.idxmax()] if len(own) else None


def main(*rows: str) -> None:
    print("| Model | Shape | TVM, ms | Keeps | MB | Over ONNX Runtime | Over OpenVINO | Speedup |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in rows or ROWS:
        with TemporaryDirectory() as scratch:
            places = f"output_dir={scratch}/out", f"mlflow.tracking_uri=sqlite:///{scratch}/m.db"
            settings = "baseline=onnxruntime", "measure.rounds=6"
            table = infersweep.sweep([*ROWS[name], *settings, *places])
        for shape, jobs in table.groupby("input_shape", sort=False):
            ours, *peers = (best(jobs, one) for one in ("tvm", "onnxruntime", "openvino"))
            cells = [name, shape, f"{ours.latency_p50_ms:.3g}", kept(ours)]
            cells.append(f"{ours.model_size_mb:.0f}")
            cells += [
                "" if p is None else f"{p.speedup / ours.speedup:.2f} {kept(p, '()')}"
                for p in peers
            ]
            print("|", " | ".join(cells), f"| {ours.speedup:.2f} |", flush=True)
        columns = ["backend", "quantization", "latency_p50_ms", "score", "retention", "meets_goal"]
        print(table.filter(columns), file=sys.stderr)
    print(f"\n{ours.threads} threads of {ours.cpu}")


def kept(job: pandas.Series, brackets: str = "") -> str:
    if pandas.isna(job.retention):
        return ""
    return f"{brackets[:1]}{job.retention:.1%}{brackets[1:]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
