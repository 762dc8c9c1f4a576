"""A tiny model of each kind of source, with examples to score and to calibrate on."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

from infersweep.serving.host import import_torchvision

_GRAPH = """<ir_version: 8, opset_import: ["": 17]>
net (float[N, 3, 16, 16] image, float[N, 8] bias) => (float[N, 8] scores, float[N, 16] features) {
    convolved = Conv<pads = [1, 1, 1, 1], kernel_shape = [3, 3]>(image, kernel)
    active = Relu(convolved)
    pooled = GlobalAveragePool(active)
    features = Flatten(pooled)
    product = MatMul(features, weights)
    scores = Add(product, bias)
}"""
_WORDS = ["good", "bad", "film", "plot", "very", "dull"]


def onnx_source(folder: Path, seed: int) -> tuple[list[str], dict[str, np.ndarray]]:
    """The overrides that name it and its data, and the inputs of one call."""
    model, random = onnx.parser.parse_model(_GRAPH), np.random.default_rng(seed)

    def noise(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    for name, shape in {"kernel": (16, 3, 3, 3), "weights": (16, 8)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise(*shape), name))
    onnx.save(model, folder / "net.onnx")
    for part in ("dataset", "calibration"):
        (folder / part).mkdir()
        for number in range(8):
            np.savez(folder / part / f"{number}.npz", image=noise(1, 3, 16, 16), bias=noise(1, 8))
    overrides = [f"{part}.path='{folder / part}'" for part in ("dataset", "calibration")]
    sample = {"image": noise(1, 3, 16, 16), "bias": noise(1, 8)}
    return [f"model.source='{folder}/net.onnx'", *overrides], sample


def checkpoint_source(folder: Path, seed: int) -> tuple[list[str], dict[str, np.ndarray]]:
    """Torch stays in a process of its own: some runtimes crash beside it."""
    subprocess.run([sys.executable, "-m", __name__, folder, str(seed)], check=True)
    overrides = [f"model.source='{folder}/bert'", "input_shape=1x16"]
    for part, words in {"dataset": _WORDS, "calibration": _WORDS[::-1]}.items():
        rows = (f"{' '.join(words[:count])}\t{count % 2}\n" for count in range(1, len(words)))
        (folder / f"{part}.tsv").write_text("text\tlabel\n" + "".join(rows))
        overrides.append(f"{part}.path='{folder / part}.tsv'")
    ones = np.ones((1, 16), np.int64)
    return overrides, {"input_ids": ones * 5, "attention_mask": ones, "token_type_ids": ones * 0}


def _save_checkpoint(folder: Path, seed: int) -> None:
    import transformers

    transformers.set_seed(seed)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    tokenizer.save_pretrained(folder / "bert")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": len(tokens)}
    config = transformers.BertConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder / "bert")


if __name__ == "__main__":
    import_torchvision()
    _save_checkpoint(Path(sys.argv[1]), int(sys.argv[2]))
