"""Which checkpoints are taken, and what the others are told."""

import json
from pathlib import Path

import pytest

from infersweep.errors import InputError
from infersweep.manifest import Model
from infersweep.model import hub
from infersweep.model.resolution import resolve_source

SEQ2SEQ = {"is_encoder_decoder": True}


def checkpoint(folder, architecture, **settings):
    config = {"architectures": [architecture], "vocab_size": 32, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("task", [None, "feature-extraction"])
@pytest.mark.parametrize(
    ("architecture", "settings", "real_task"),
    [
        ("GPT2LMHeadModel", {}, "text generation"),
        ("T5ForConditionalGeneration", SEQ2SEQ, "text-to-text generation"),
        ("WhisperForConditionalGeneration", SEQ2SEQ | {"num_mel_bins": 80}, "speech or audio"),
        ("Wav2Vec2ForCTC", {"conv_dim": [512]}, "speech or audio"),
    ],
)
def test_a_model_for_another_task_is_refused(tmp_path, architecture, settings, real_task, task):
    model = Model(source=checkpoint(tmp_path, architecture, **settings), task=task)
    with pytest.raises(InputError, match=rf"a model for {real_task} \({architecture}\)"):
        resolve_source(model, with_weights=False)


@pytest.mark.parametrize(
    ("architecture", "settings", "task"),
    [
        ("BartForSequenceClassification", SEQ2SEQ, "text-classification"),
        ("BertForMaskedLM", {}, "feature-extraction"),
    ],
)
def test_a_classifier_and_a_masked_lm_are_taken(tmp_path, architecture, settings, task):
    model = Model(source=checkpoint(tmp_path, architecture, **settings))
    assert resolve_source(model, with_weights=False).task == task


def test_a_sentence_transformer_that_calls_itself_a_masked_lm_embeds(tmp_path):
    folder = Path(checkpoint(tmp_path, "MPNetForMaskedLM"))
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="Cannot tell the task"):
        resolve_source(Model(source=str(folder)))
    (folder / "modules.json").write_text("[]")
    assert resolve_source(Model(source=str(folder))).task == "feature-extraction"


@pytest.mark.parametrize(
    ("files", "is_pickled"),
    [
        ([], False),
        (["model.safetensors", "pytorch_model.bin"], False),
        (["pytorch_model.bin"], True),
    ],
)
def test_only_pickled_weights_ask_for_trust(tmp_path, monkeypatch, files, is_pickled):
    checkpoint(tmp_path, "BertModel")
    monkeypatch.setattr(hub, "download", lambda *_: tmp_path)
    monkeypatch.setattr(hub, "_file_names", lambda *_: files)
    with pytest.raises(InputError, match="pickle" if is_pickled else "not downloaded") as refusal:
        resolve_source(Model(source="owner/name"))
    assert ("model.trust=true" in str(refusal.value)) == is_pickled
