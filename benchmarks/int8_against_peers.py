"""TVM's int8 beside ONNX Runtime's and OpenVINO's: untuned, the same pinned threads, in one sweep.

python benchmarks/int8_against_peers.py scored [ROW...]  # with data, and the peers' best recipes
python benchmarks/int8_against_peers.py shapes [ROW...]  # other shapes and models, timed only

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
SCORED = {
    "distilbert": [*SST2, "input_shape=1x128"],
    "sentences": [*SST2, "measure.scope=pipeline", "dynamic_dims=[[1,16],[1,32],[1,48],[1,64]]"],
    "roberta": ["model=roberta_squad2", *SQUAD, "input_shape=1x256", "goal.min_retention=0.996"],
    "vit": ["model.source=google/vit-base-patch16-224", *IMAGENET],
    "minilm": ["model=minilm", *STS],
    "resnet50": ["model=resnet50", *IMAGENET],
    "mobilenetv3": [*MOBILENET, "model.task=image-classification", *IMAGENET],
}
SHAPES = {
    "distilbert": ["model=distilbert_sst2", "input_shape=1x7,1x77,1x384,8x128"],
    "mpnet": ["model.source=sentence-transformers/all-mpnet-base-v2"],
    "dinov2": ["model.source=facebook/dinov2-small"],
}
RECIPES = {
    "scored": ["backend=onnxruntime,openvino,tvm", "quantization=dynamic_int8,static_int8"],
    "shapes": ["backend=onnxruntime,tvm", "quantization=dynamic_int8"],
}


def best(jobs: pandas.DataFrame, backend: str) -> pandas.Series | None:
    own = jobs[(jobs.backend == backend) & (jobs.quantization != "none") & (jobs.status == "ok")]
    own = own[own.meets_goal] if own.meets_goal.any() else own
    return own.loc[own.speedup.idxmax()] if len(own) else None


def main(suite: str, *rows: str) -> None:
    models = SCORED if suite == "scored" else SHAPES
    print("| Model | Shape | TVM, ms | Keeps | MB | Over ONNX Runtime | Over OpenVINO | Speedup |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in rows or models:
        with TemporaryDirectory() as scratch:
            places = f"output_dir={scratch}/out", f"mlflow.tracking_uri=sqlite:///{scratch}/m.db"
            # The peers get the exact rewrites, which TVM always applies.
            fair = "baseline=onnxruntime", "optimization=exact", "measure.rounds=6"
            table = infersweep.sweep([*models[name], *RECIPES[suite], *fair, *places])
        cohorts = list(table.groupby("input_shape", sort=False))
        for shape, jobs in cohorts[-1:] if suite == "scored" else cohorts:
            ours, *peers = (best(jobs, one) for one in ("tvm", "onnxruntime", "openvino"))
            cells = [name, shape, f"{ours.latency_p50_ms:.3g}", kept(ours)]
            cells.append(f"{ours.model_size_mb:.0f}")
            cells += [
                "" if p is None else f"{p.speedup / ours.speedup:.2f} {kept(p, '()')}"
                for p in peers
            ]
            print("|", " | ".join(cells), f"| {ours.speedup:.2f} |", flush=True)
    print(f"\n{ours.threads} threads of {ours.cpu}")


def kept(job: pandas.Series, brackets: str = "") -> str:
    if pandas.isna(job.retention):
        return ""
    return f"{brackets[:1]}{job.retention:.1%}{brackets[1:]}"


if __name__ == "__main__":
    main(*sys.argv[1:])
