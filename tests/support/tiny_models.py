"""Generates tiny models. Torch stays in a process of its own, away from TVM."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from infersweep.serving.host import import_torchvision

WORDS = "good bad film plot the a is was not very dull fine who what where lives in paris rome"


def make_all(folder):
    subprocess.run([sys.executable, __file__, folder], check=True, capture_output=True)
    onnx.save(
        graph(
            "(float[N, 32] x) => (float[N, 16] y) { h = MatMul(x, w) \n y = Relu(h) }",
            w=(32, 16),
        ),
        folder / "dense.onnx",
    )
    return folder


def graph(text, opset=18, seed=0, **weights):
    """A model from ONNX's text form. A tuple stands for random weights of that shape."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> test {text}')
    random = np.random.default_rng(seed)
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = random.standard_normal(value).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def _save_checkpoints(folder):
    import torch
    import transformers as hf

    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split()]
    tokenizer = hf.BertTokenizer({token: number for number, token in enumerate(tokens)})
    bert = hf.BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.3,
        id2label={0: "Negative", 1: "Positive"},
    )
    resnet = hf.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[16, 32],
        depths=[1, 1],
        id2label={0: "tabby, tabby cat", 1: "dog", 2: "sea lion"},
    )
    tags = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    tagger = hf.BertConfig(**bert.to_diff_dict() | {"id2label": tags, "label2id": None})
    raw = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    ranker = hf.BertConfig(
        **bert.to_diff_dict() | {"id2label": {0: "score"}, "label2id": None} | raw
    )
    images = hf.ConvNextImageProcessorPil(size={"shortest_edge": 32})
    for name, model, preprocessor in [
        ("classifier", hf.BertForSequenceClassification(bert), tokenizer),
        ("answerer", hf.BertForQuestionAnswering(bert), tokenizer),
        ("resnet", hf.ResNetForImageClassification(resnet), images),
        ("tagger", hf.BertForTokenClassification(tagger), tokenizer),
        ("embedder", hf.BertModel(bert), tokenizer),
        ("ranker", hf.BertForSequenceClassification(ranker), tokenizer),
    ]:
        model.save_pretrained(folder / name)
        preprocessor.save_pretrained(folder / name)


if __name__ == "__main__":
    import_torchvision()
    _save_checkpoints(Path(sys.argv[1]))
