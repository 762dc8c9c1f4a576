"""Runs an OpenVINO model. Its weights are stored once, and each gear is compiled when needed."""

import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # else importing it sends a report

import openvino

from infersweep.serving.tensors import Arrays, RefusedError, TensorSpec, gear_of

__all__ = ["DESCRIPTION", "MODEL", "OpenVinoSession", "openvino"]
MODEL, DESCRIPTION = "model.xml", "model.json"


class OpenVinoSession:
    def __init__(self, folder: Path, threads: int, profiled: bool = False) -> None:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        self._gears, self._outputs = description["gears"], description["outputs"]
        self._core = openvino.Core()
        self._model = self._core.read_model(folder / MODEL)
        self.inputs = {
            name: TensorSpec(self._model.input(name).element_type.to_dtype().name)
            for name in self._gears[0]
        }
        self._settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # else it takes fewer threads than the others have
            "INFERENCE_PRECISION_HINT": description["computes_in"],  # it would choose bf16
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "PERF_COUNT": profiled,
        }
        self.requests: dict[int, Any] = {}
        if len(self._gears) == 1:
            self._compile(0)

    def run(self, inputs: Arrays) -> Arrays:
        gear = gear_of(self._gears, inputs)
        request = self.requests.get(gear) or self._compile(gear)
        outputs = request.infer(inputs, share_inputs=True).to_tuple()
        return dict(zip(self._outputs, outputs, strict=True))

    def _compile(self, gear: int) -> Any:
        model = self._model.clone()
        model.reshape(self._gears[gear])
        compiled = self._core.compile_model(model, "CPU", self._settings)
        wanted = self._settings["INFERENCE_PRECISION_HINT"]
        if (used := compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()) != wanted:
            raise RefusedError(f"OpenVINO would compute in {used} on this CPU, not in {wanted}.")
        self.requests[gear] = compiled.create_infer_request()
        return self.requests[gear]
