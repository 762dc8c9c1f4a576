"""TVM's median latency over ONNX Runtime's: fp32, the same pinned threads, in shuffled rounds.

python benchmarks/tvm_against_onnxruntime.py tuned [MODEL...]    # 0 and 1,500 trials
python benchmarks/tvm_against_onnxruntime.py untuned [MODEL...]  # other models and shapes
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

import infersweep

FILES = Path(os.environ["INFERSWEEP_TEST_DATA"], "onnx")
MOBILENET = f"model.source={FILES}/mobilenetv3-small/model.onnx"
SUITES = {
    "tuned": {
        "resnet50": ["model=resnet50"],
        "distilbert": ["model=distilbert_sst2"],
        "mobilenetv3": [MOBILENET, "input_shape=1x3x224x224"],
    },
    "untuned": {
        "roberta": ["model=roberta_squad2", "input_shape=1x128"],
        "vit": ["model.source=google/vit-base-patch16-224"],
        "minilm": ["model.source=sentence-transformers/all-MiniLM-L6-v2"],
        "distilbert": ["model=distilbert_sst2", "input_shape=1x7,1x77,1x384,3x128"],
        "resnet50": ["model=resnet50", "input_shape=3x3x224x224,1x3x225x191"],
        "mobilenetv3": [MOBILENET, "input_shape=3x3x224x224,1x3x225x191"],
        "resnet_v2": ["model.source=SCRATCH/resnet_v2.onnx"],
        "super-resolution": [
            f"model.source={FILES}/super-resolution/super_resolution.onnx",
            "input_shape=1x1x224x224",
        ],
        "paddleocr-cls": [
            f"model.source={FILES}/paddleocr-cls/ch_ppocr_mobile_v2.0_cls_infer.onnx",
            "input_shape=1x3x48x192",
        ],
        "mnist-8": [f"model.source={FILES}/mnist-8/model.onnx"],
    },
}


def resnet_v2() -> onnx.ModelProto:
    """Bottlenecks that normalise before they convolve, with random weights."""
    random, nodes, weights = np.random.default_rng(0), [], []

    def add(operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                weights.append(numpy_helper.from_array(value.astype("f"), f"w{len(weights)}"))
            names.append(value if isinstance(value, str) else weights[-1].name)
        nodes.append(helper.make_node(operator, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def convolve(x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        kernel = random.standard_normal((filters, channels, size, size)) / size / channels**0.5
        return add("Conv", x, kernel, pads=[size // 2] * 4, strides=[stride] * 2)

    def activate(x: str, channels: int) -> str:
        scale, shift, mean, variance = random.uniform(0.5, 1, (4, channels))
        return add("Relu", add("BatchNormalization", x, scale, shift, mean, variance))

    x = activate(convolve("data", 3, 64, 7, 2), 64)
    x, channels = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride, active = 2 if block == 0 and width > 64 else 1, activate(x, channels)
            y = activate(convolve(active, channels, width, 1), width)
            y = convolve(activate(convolve(y, width, width, 3, stride), width), width, 4 * width, 1)
            x = add("Add", y, x if block else convolve(active, channels, 4 * width, 1, stride))
            channels = 4 * width
    y = add("GlobalAveragePool", activate(x, channels))
    ends = [[helper.make_tensor_value_info("data", 1, [1, 3, 224, 224])]]
    ends.append([helper.make_tensor_value_info(y, 1, [1, channels, 1, 1])])
    graph = helper.make_graph(nodes, "resnet_v2", *ends, weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def main(suite: str, *models: str) -> None:
    with TemporaryDirectory() as scratch:
        onnx.save(resnet_v2(), f"{scratch}/resnet_v2.onnx")
        print("| Model | Shape | Trials | ONNX Runtime, ms | TVM, ms | Ratio | Error | Build, s |")
        print("|---|---|--:|--:|--:|--:|--:|--:|")
        for name in models or SUITES[suite]:
            table = infersweep.sweep(
                [
                    *(word.replace("SCRATCH", scratch) for word in SUITES[suite][name]),
                    *(
                        "backend=tvm",
                        "baseline=onnxruntime",
                        f"measure.rounds={10 if suite == 'tuned' else 5}",
                    ),
                    f"tuning.trials={'0,1500' if suite == 'tuned' else 0}",
                    f"output_dir={scratch}/{name}",
                    f"mlflow.tracking_uri=sqlite:///{scratch}/mlflow.db",
                ]
            )
            for job in table[table.backend == "tvm"].itertuples():
                if job.status != "ok":
                    raise SystemExit(f"{name}: {job.reason}")
                print(
                    f"| {name} | {job.input_shape} | {job.tuning_trials} "
                    f"| {job.latency_p50_ms * job.speedup:.3g} | {job.latency_p50_ms:.3g} "
                    f"| {1 / job.speedup:.2f} | {job.output_max_abs_diff:.0e} "
                    f"| {job.build_s:.0f} |",
                    flush=True,
                )
        print(f"\n{job.threads} threads of {job.cpu}")


if __name__ == "__main__":
    main(*sys.argv[1:])
