"""Saves models with real tokenizers, and what their owners' libraries answer with them.

It runs as a script, so that torch stays away from TVM. Each model is saved as ONNX too.
"""

import json
import shutil
import sys
import warnings
from pathlib import Path

TOKENIZERS = {
    "wordpiece": "google-bert/bert-base-cased",
    "bpe": "FacebookAI/roberta-base",
    "sentencepiece": "FacebookAI/xlm-roberta-base",
}
CHINESE = "我住在北京。他在上海工作。"
TEXTS = [
    "Angela Merkel flew (Berlin) to Paris, and Wolfgang's e-mail went to New York.",
    " Zoë paid  $1,200.50 in São Paulo\n🙂 ",
    CHINESE,
    "one",
]
LONG = " ".join(f"The road {n} runs {n}00km from Saint-Étienne to Łódź." for n in range(70))
QUESTIONS = [
    ("How far is it?", "The coast lies 400km (250mi) away, past Clermont-Ferrand."),
    ("Who flew?", TEXTS[0]),
    ("Which road is the longest?", LONG),
    ("Where?", CHINESE),
]
PAIRS = [("Who FLEW?", TEXTS[0]), (TEXTS[1], LONG), (LONG, LONG + " More."), (LONG, "one")]
ALL_MODES = ["lasttoken", "mean_sqrt_len_tokens", "weightedmean", "cls", "mean", "max"]
OLD_POOLING = {
    "word_embedding_dimension": 16,
    "pooling_mode_mean_sqrt_len_tokens": True,
    "pooling_mode_max_tokens": True,
}


def _save_graph(model, folder, names):
    import torch

    class Graph(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask, segments):
            outputs = self.model(input_ids=ids, attention_mask=mask, token_type_ids=segments)
            return tuple(outputs[name] for name in names)

    ids, inputs = torch.full((1, 5), 7), ["input_ids", "attention_mask", "token_type_ids"]
    torch.onnx.export(
        Graph().eval(),
        (ids, torch.tensor([[1, 1, 1, 1, 0]]), ids * 0),
        folder / "model.onnx",
        input_names=inputs,
        output_names=names,
        dynamic_axes={name: {0: "batch", 1: "length"} for name in inputs},
        dynamo=False,
    )


def _entities(model, tokenizer, strategy):
    from transformers import pipeline

    tag = pipeline("ner", model, tokenizer=tokenizer, aggregation_strategy=strategy)
    keys = "entity_group", "start", "end", "score"
    return [[[entity[key] for key in keys] for entity in tag(text)] for text in TEXTS]


def _answers(folder):
    """Only Transformers 4 has this pipeline, so it runs in Optimum's environment."""
    import torch
    from transformers import BertForQuestionAnswering, PreTrainedTokenizerFast, pipeline

    settings = json.loads((folder / "tokenizer_config.json").read_text())
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        model_input_names=[
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * ("wordpiece" in folder.name),
        ],
        **{key: settings[key] for key in ("cls_token", "pad_token", "model_max_length")},
    )
    model = BertForQuestionAnswering.from_pretrained(folder, dtype=torch.float32)
    ask = pipeline("question-answering", model, tokenizer=tokenizer, max_answer_len=30)
    return [
        # Its documentation says not to align to words in Chinese.
        ask(question=q, context=c, handle_impossible_answer=abstains, align_to_words=c != CHINESE)
        for abstains in (False, True)
        for q, c in QUESTIONS
    ]


def _tiny(root, kind):
    import torch
    import transformers as hf
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    tokenizer = hf.AutoTokenizer.from_pretrained(TOKENIZERS[kind])

    def saved(name, head, outputs, **settings):
        torch.manual_seed(0)
        config = hf.BertConfig(
            vocab_size=len(tokenizer),
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
            initializer_range=0.5,
            type_vocab_size=2 if kind == "wordpiece" else 1,
            pad_token_id=tokenizer.pad_token_id,
            **settings,
        )
        model, folder = head(config).eval(), root / f"{kind}-{name}"
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        _save_graph(model, folder, outputs)
        return model, folder

    tags = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
    model, folder = saved("tagger", hf.BertForTokenClassification, ["logits"], id2label=tags)
    yield folder, _entities(model, tokenizer, "first" if kind == "wordpiece" else "simple")

    saved("answerer", hf.BertForQuestionAnswering, ["start_logits", "end_logits"])

    _, folder = saved("embedder", hf.BertModel, ["last_hidden_state"])
    prompts = {"prompts": {"own": "Represent This: "}, "default_prompt_name": "own"}
    modules = [Transformer(str(folder)), Pooling(16, ALL_MODES, include_prompt=False), Normalize()]
    embedder = SentenceTransformer(modules=modules, truncate_dim=90, **prompts)
    embedder.max_seq_length = 40
    embedder.save(str(folder), create_model_card=False)
    yield folder, embedder.encode([*TEXTS, LONG])

    folder = shutil.copytree(folder, root / f"{kind}-old-embedder")  # as older releases save it
    (folder / "1_Pooling/config.json").write_text(json.dumps(OLD_POOLING))
    settings = {"max_seq_length": 200, "do_lower_case": True}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    yield folder, SentenceTransformer(str(folder)).encode([*TEXTS, LONG])

    _, folder = saved("ranker", hf.BertForSequenceClassification, ["logits"], num_labels=1)
    activation = {"wordpiece": "Identity", "bpe": "Tanh", "sentencepiece": "Sigmoid"}[kind]
    ranker = CrossEncoder(
        str(folder), max_length=41, activation_fn=getattr(torch.nn, activation)(), **prompts
    )
    ranker.save(str(folder), create_model_card=False)
    yield folder, ranker.predict(PAIRS)


def _published(root):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    embedder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    yield root / "minilm", embedder.encode([*TEXTS, LONG])
    yield root / "reranker", CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2").predict(PAIRS)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    root = Path(sys.argv[1])
    if sys.argv[2:] == ["answers"]:
        groups = [[(folder, _answers(folder)) for folder in root.glob("*-answerer")]]
    else:
        from infersweep.serving.host import import_torchvision

        import_torchvision()
        groups = [*(_tiny(root, kind) for kind in TOKENIZERS), _published(root)]
    for cases in groups:
        for folder, answers in cases:
            folder.mkdir(exist_ok=True)
            text = json.dumps(answers, default=lambda array: array.tolist())
            (folder / "expected.json").write_text(text)
