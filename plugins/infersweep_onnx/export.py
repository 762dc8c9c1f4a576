"""Exports to ONNX with PyTorch's own exporters."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch

from infersweep.backend import Source
from infersweep.errors import UnsupportedError
from infersweep.serving.tensors import Shape
from infersweep_onnx import MODEL
from infersweep_onnx.files import save
from infersweep_pytorch.session import Checkpoint, Program, load_model

from transformers import masking_utils  # isort: skip (the session imports torchvision first)

_OPSET = 18
_TEXT_AXES, _IMAGE_AXES = {0: "batch_size", 1: "sequence_length"}, {2: "height", 3: "width"}
_READ = ("logits", "start_logits", "end_logits", "pred_boxes", "image_embeds")


def export_checkpoint(out: Path, *, model: Path, source: Source, shape: Shape) -> None:
    """Traces the model at `shape`. That is several times quicker than torch.export, and gives a
    graph that MindSpore Lite runs too. Each job's check finds a size that the trace has fixed."""
    use_plain_masks()
    loaded = Checkpoint(load_model(model, attn_implementation="eager"), source.task)
    sample = {name: _sample(name, shape) for name in loaded.inputs}
    if loaded.model.config.is_encoder_decoder and "input_ids" in sample:
        sample["input_ids"].fill_(loaded.model.config.eos_token_id + 1)[:, 1] -= 1  # one end token
    with torch.no_grad():
        outputs = loaded(sample)
    names = [name for name in outputs if name in _READ] or ["last_hidden_state"]
    axes = dict.fromkeys(sample, _TEXT_AXES) | {name: {0: "batch_size"} for name in names}
    if "pixel_values" in sample:
        axes["pixel_values"] = {0: "batch_size"} | _IMAGE_AXES
    elif source.task != "text-classification":
        axes |= dict.fromkeys(names, _TEXT_AXES)

    class Graph(torch.nn.Module):  # type: ignore[misc]
        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            outputs = loaded(dict(zip(sample, tensors, strict=True)))
            return tuple(outputs[name] for name in names)

    graph: Any = Graph()  # it takes the model's parts, so that layers keep the checkpoint's names
    vars(graph).update(
        {key: vars(loaded.model)[key] for key in ("_modules", "_parameters", "_buffers")}
    )
    options = {"input_names": list(sample), "output_names": names, "dynamic_axes": axes}
    with torch.no_grad():
        _export(out, graph.eval(), tuple(sample.values()), dynamo=False, **options)


def export_program(out: Path, *, model: Path) -> None:
    program = Program(model)
    names = {
        "input_names": list(program.inputs),
        "output_names": list(filter(None, program.outputs)),
    }
    _export(out, program.exported, (), dynamo=True, external_data=False, **names)


def _export(out: Path, model: Any, sample: tuple[Any, ...], **options: Any) -> None:
    with TemporaryDirectory(dir=out) as scratch:
        exported = Path(scratch, MODEL)
        try:
            torch.onnx.export(model, sample, str(exported), opset_version=_OPSET, **options)
        except torch.onnx.OnnxExporterError as error:
            print(error)
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            reason = " ".join(str(cause).split())[:200]
            raise UnsupportedError(f"PyTorch cannot export the model to ONNX: {reason}") from None
        if len(list(Path(scratch).iterdir())) > 1:  # a large model's weights are in other files
            save(onnx.load(exported), out)
        else:
            exported.rename(out / MODEL)


def _sample(name: str, shape: Shape) -> Any:
    if name == "pixel_values":
        return torch.ones(shape)
    values = torch.full(shape, int(name != "token_type_ids"))
    values[-1, -1] = 0  # without padding, Transformers would leave the mask out
    return values


def use_plain_masks() -> None:
    """Keeps a padding mask as one row, where Transformers would gather a row for each token."""
    masking_utils.AttentionMaskInterface.register("eager", _eager_mask)


def _eager_mask(mask_function: Any, attention_mask: Any, dtype: Any, **options: Any) -> Any:
    if mask_function is not masking_utils.bidirectional_mask_function:
        given = {"mask_function": mask_function, "attention_mask": attention_mask, "dtype": dtype}
        return masking_utils.eager_mask(**given, **options)
    if attention_mask is None:
        return None
    # These are the operators in which ONNX Runtime's attention fusion recognises a mask.
    batch, length = attention_mask.shape
    padding = 1 - attention_mask.to(dtype)[:, None, None, :].expand(batch, 1, 1, length)
    return padding.masked_fill(padding.bool(), torch.finfo(dtype).min)
