"""Static int8 through NNCF."""

import os
from collections.abc import Iterator
from pathlib import Path

from infersweep.backend.recipes import int8_facts
from infersweep.bench.search import feeds
from infersweep.errors import UnsupportedError
from infersweep.manifest import Quantization
from infersweep.serving.host import hiding
from infersweep.serving.tensors import Arrays, TensorSpec
from infersweep.steps import Facts
from infersweep_openvino.session import MODEL, openvino

os.environ["NNCF_CI"] = "1"  # turns NNCF's telemetry off
with hiding("torch"):
    import nncf
    from nncf.quantization import advanced_parameters, range_estimator


def quantize(
    out: Path, *, model: Path, calibration: Path, settings: Quantization, saturates: bool
) -> Facts:
    source = openvino.Core().read_model(model / MODEL)
    inputs = {one.any_name: TensorSpec(one.element_type.to_dtype().name) for one in source.inputs}

    class Examples:
        """An iterable rather than a generator, because NNCF reads the examples several times."""

        def __iter__(self) -> Iterator[Arrays]:
            return feeds(calibration, inputs)

    reduce_range = saturates if settings.reduce_range is None else settings.reduce_range
    ranges = range_estimator.RangeEstimatorParametersSet
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if reduce_range else nncf.OverflowFix.DISABLE,
        weights_quantization_params=advanced_parameters.QuantizationParameters(
            per_channel=settings.per_channel
        ),
    )
    if settings.method:
        by_method = {"minmax": ranges.MINMAX, "percentile": ranges.MEAN_QUANTILE}
        advanced.activations_range_estimator_params = by_method[settings.method]
    before = _count(source, "FakeQuantize")
    is_transformer = _count(source, "MatMul") >= _count(source, "Convolution")
    quantized = nncf.quantize(
        source,
        nncf.Dataset(Examples()),
        subset_size=len(list(calibration.iterdir())),
        model_type=nncf.ModelType.TRANSFORMER if is_transformer else None,
        advanced_parameters=advanced,
    )
    if _count(quantized, "FakeQuantize") <= before:
        raise UnsupportedError("Nothing to quantize: NNCF found no supported fp32 operator.")
    openvino.save_model(quantized, out / MODEL, compress_to_fp16=False)
    return int8_facts(full_range=not reduce_range, saturates=saturates)


def _count(model: openvino.Model, kind: str) -> int:
    return sum(node.get_type_name() == kind for node in model.get_ops())
