"""measure.scope=training_step."""

import pytest

import infersweep
from infersweep import InputError

TRAIN = "measure.scope=training_step", "input_shape=4x12"


def losses(result):
    assert result.status == "ok", result.reason
    return [loss for _, loss in result.curves["loss"]]


def test_the_loss_falls_on_the_users_batch_and_nothing_is_served(sweep, models, tmp_path):
    (tmp_path / "train.tsv").write_text("text\tlabel\ngood film\t1\nvery bad dull plot\t0\n")
    overrides = f"model.source={models}/classifier", *TRAIN
    results = sweep(*overrides, f"dataset.path={tmp_path}/train.tsv")
    curve = losses(results["pytorch"])
    assert (len(curve), curve) == (20, sorted(set(curve), reverse=True))
    assert curve != losses(sweep(*overrides, folder="generated")["pytorch"])
    assert len(results["pytorch"].curves["step_ms"]) == 4
    assert "has no measure.scope=training_step" in results["onnxruntime"].reason
    with pytest.raises(InputError, match="no model that answers"):
        infersweep.load(tmp_path / "out")


@pytest.mark.parametrize("model", ["dense.onnx", "resnet", "embedder"])
def test_only_a_text_classifier_trains(sweep, models, model):
    with pytest.raises(InputError, match="trains a text classifier"):
        sweep(f"model.source={models}/{model}", *TRAIN)


@pytest.mark.real
@pytest.mark.parametrize(
    "model",
    [["classifier"], ["embedder", "model.task=text-classification", "model.labels=[a,b,c]"]],
)
def test_onnx_runtime_learns_what_pytorch_learns(sweep, models, model):
    source = f"model.source={models}/{model[0]}", *model[1:]
    results = sweep(*source, *TRAIN, "backend=onnxruntime_training")
    ours, theirs = losses(results["onnxruntime_training"]), losses(results["pytorch"])
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0] * 0.99
    assert results["onnxruntime_training"].metrics["peak_memory_mb"] > 0
