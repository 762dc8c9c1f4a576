"""Converts ONNX to OpenVINO's format, and records the gears and precision to compile for."""

import json
from collections.abc import Sequence
from pathlib import Path

import onnx

from infersweep.backend import Cpu
from infersweep.backend.recipes import storage_only_note
from infersweep.cache import link_files
from infersweep.errors import UnsupportedError
from infersweep.serving.tensors import Shapes
from infersweep.steps import Facts
from infersweep_onnx import MODEL as ONNX_MODEL
from infersweep_onnx.narrowing import require_32_bits
from infersweep_openvino.session import DESCRIPTION, MODEL, openvino


def convert(out: Path, *, model: Path, to_fp16: bool) -> None:
    require_32_bits(onnx.load(model / ONNX_MODEL).graph, "OpenVINO")
    try:
        converted = openvino.Core().read_model(model / ONNX_MODEL)
    except RuntimeError as error:
        print(error)
        cause = " ".join(str(error).rpartition("Summary:")[2].replace("--", "").split())[:200]
        raise UnsupportedError(
            f"OpenVINO cannot read the model ({cause}). Use backend=onnxruntime."
        ) from None
    for output in converted.outputs:  # keep only each output's name from the ONNX file
        output.set_names({output.node.friendly_name.removesuffix("/sink_port_0")})
    openvino.save_model(converted, out / MODEL, compress_to_fp16=to_fp16)


def specialise(
    out: Path, *, model: Path, gears: Sequence[Shapes], precision: str, cpu: Cpu
) -> Facts:
    is_native = precision != "fp32" and cpu.computes_in(precision)
    if precision == "bf16" and not is_native:
        raise UnsupportedError("This CPU has no bf16 instructions, and OpenVINO needs them.")
    link_files(model, out)
    converted = openvino.Core().read_model(out / MODEL)
    taken = {name for one in converted.inputs for name in one.names}
    description = {
        "gears": [{name: shape for name, shape in gear.items() if name in taken} for gear in gears],
        "outputs": [output.any_name for output in converted.outputs],
        "computes_in": precision.replace("fp", "f") if is_native else "f32",
    }
    (out / DESCRIPTION).write_text(json.dumps(description))
    if is_native:
        return Facts(cpu_needs=(cpu.need_for(precision),))
    return Facts(notes=(storage_only_note("OpenVINO", precision),) if precision == "fp16" else ())
