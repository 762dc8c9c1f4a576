"""Saves the kinds of model that people bring, and what their own libraries answer with them.

It runs as a script, so that torch stays away from TVM. Each model's folder gets expected.json.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

from infersweep.serving.host import import_torchvision
from support.tiny_models import WORDS

TEXTS = ["the plot is very dull", "who lives in rome", " ".join(WORDS.split() * 2)]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3}


def photo(width=64, height=48, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _texts(root, base):
    import peft
    import torch
    import transformers as hf
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = hf.AutoTokenizer.from_pretrained(base / "classifier")

    def scores(model):
        calls = (
            tokenizer(text, return_tensors="pt", return_token_type_ids=False) for text in TEXTS
        )
        return [model.eval()(**call).logits[0].softmax(0) for call in calls]

    ropes = {"full_attention": {"rope_theta": 7.0}, "sliding_attention": {"rope_theta": 3.0}}
    ids = {f"{name}_token_id": n for n, name in enumerate(["pad", "bos", "cls", "sep", "eos"])}
    config = hf.ModernBertConfig(
        vocab_size=len(tokenizer),
        max_position_embeddings=64,
        local_attention=8,
        rope_parameters={kind: own | {"rope_type": "default"} for kind, own in ropes.items()},
        **SIZES | ids,
    )
    (rope := hf.ModernBertForSequenceClassification(config)).save_pretrained(root / "rope")
    tokenizer.save_pretrained(root / "rope")
    yield "rope", scores(rope)

    model = hf.AutoModelForSequenceClassification.from_pretrained(base / "embedder", num_labels=3)
    torch.nn.init.normal_(model.classifier.weight)
    lora = {"target_modules": ["query", "value"], "init_lora_weights": False}
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **lora))
    adapted.save_pretrained(root / "adapter")
    yield "adapter", scores(adapted)

    layers = [
        modules.Transformer(str(base / "embedder")),
        modules.Pooling(32, include_prompt=False),
        modules.Dense(32, 24),
        modules.Normalize(),
        modules.Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
    ]
    searcher = SentenceTransformer(modules=layers, prompts={"query": "who ", "document": "a film "})
    searcher.save(str(root / "searcher"), create_model_card=False)
    encoders = searcher.encode, searcher.encode_query, searcher.encode_document
    yield "searcher", [encode(TEXTS) for encode in encoders]


def _images(root):
    import transformers as hf

    def saved(name, model, processor):
        model.save_pretrained(root / name), processor.save_pretrained(root / name)
        return model.eval(), processor(photo(), return_tensors="pt")

    vision = SIZES | {"image_size": 32, "patch_size": 8}
    sizes = {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}}
    config = hf.Dinov2Config(**vision | {"image_size": 48})
    model, pixels = saved("dino", hf.Dinov2Model(config), hf.BitImageProcessorPil(**sizes))
    yield "dino", model(**pixels).pooler_output[0]

    model = hf.ViTModel(hf.ViTConfig(**vision), add_pooling_layer=False)
    model, pixels = saved("vit", model, hf.BitImageProcessorPil(**sizes))
    yield "vit", model(**pixels).last_hidden_state[0, 0]

    config = hf.CLIPConfig(text_config=SIZES, vision_config=vision, projection_dim=12)
    config.text_config.vocab_size = 8
    model, pixels = saved("clip", hf.CLIPModel(config), hf.CLIPImageProcessorPil(**sizes))
    yield "clip", model.get_image_features(**pixels).pooler_output[0]

    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    parts = {"layers": 1, "ffn_dim": 32, "attention_heads": 2}
    config = hf.DetrConfig(
        backbone_config=backbone,
        d_model=32,
        num_queries=6,
        init_std=0.5,
        id2label={0: "cat", 1: "dog"},
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in parts.items()},
    )
    processor = hf.DetrImageProcessorPil(size={"shortest_edge": 48, "longest_edge": 80})
    model, _ = saved("detr", hf.DetrForObjectDetection(config), processor)
    answers = []
    for image in photo(128, 96), photo(96, 96):  # the second is padded to the first one's size
        padded = processor(image, pad_size={"height": 48, "width": 64}, return_tensors="pt")
        (found,) = processor.post_process_object_detection(model(**padded), 0.3, [image.size[::-1]])
        answers.append(found)
    yield "detr", answers


def _programs(root):
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(10, 16), torch.nn.Linear(16, 3)
            self.drop = torch.nn.Dropout(0.5)

        def forward(self, ids, scale, *, extra):
            scores = self.head(self.drop(self.table(ids)).mean(1)) * scale + extra["bias"]
            scores = scores if ids.shape[1] % 2 else -scores
            return {"scores": scores, "best": scores.argmax(1)}

    net, ids, bias = Net(), torch.arange(10).reshape(2, 5), torch.ones(2, 3)
    free = torch.export.Dim.AUTO
    axes = {"ids": {0: free, 1: free}, "scale": None, "extra": {"bias": {0: free}}}
    for name, trains in ("training", True), ("program", False):
        example = (ids, 2), {"extra": {"bias": bias}}
        program = torch.export.export(net.train(trains), *example, dynamic_shapes=axes)
        (root / name).mkdir()
        torch.export.save(program, root / name / "model.pt2")
    yield "program", net(ids[:1, :3], 2, extra={"bias": bias[:1]})
    torch.jit.script(net.head).save(root / "script.pt")
    torch.save(net.state_dict(), root / "weights.pth")


if __name__ == "__main__":
    import torch

    warnings.simplefilter("ignore")
    import_torchvision(), torch.manual_seed(0), torch.set_grad_enabled(False)
    root, base = map(Path, sys.argv[1:])
    for cases in _texts(root, base), _images(root), _programs(root):
        for name, answers in cases:
            text = json.dumps(answers, default=lambda array: array.tolist())
            (root / name / "expected.json").write_text(text)
