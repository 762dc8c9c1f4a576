"""ONNX Runtime's recipes, and the quantizer's settings for each."""

from collections.abc import Iterator
from dataclasses import replace

from infersweep.backend import Cpu, Source
from infersweep.backend.recipes import AUTO, DYNAMIC_INT8, STATIC_INT8, Recipe
from infersweep.manifest import Quantization, Record


class QuantizerSettings(Record):
    """The defaults are Optimum's."""

    signed_weights: bool = True
    per_channel: bool = True
    reduce_range: bool = False
    refined: bool = False
    """Whether to add infersweep's rewrites, such as per-row table scales and outlier scaling."""
    keep_float: tuple[str, ...] = ()
    computed_products: bool = True
    """Whether a MatMul without weights, as in attention, is quantized too."""
    operators: tuple[str, ...] = (
        *("MatMul", "Attention", "LSTM", "Gather", "EmbedLayerNormalization"),
        *("Conv", "Transpose"),
    )

    @property
    def full_range(self) -> bool:
        """Whether int8 products can saturate without VNNI. With unsigned weights they cannot."""
        return self.signed_weights and not self.reduce_range


PRESETS = {  # Optimum's
    "arm64": QuantizerSettings(),
    "avx2": QuantizerSettings(signed_weights=False),
    "avx512": QuantizerSettings(),
    "avx512_vnni": QuantizerSettings(),
}


def _variations(is_cnn: bool, cpu: Cpu) -> list[dict[str, object]]:
    dynamic: dict[str, object] = {"name": DYNAMIC_INT8.name}
    static: dict[str, object] = {"name": STATIC_INT8.name}
    if is_cnn:
        options = [static, static | {"method": "percentile"}, dynamic]
    else:
        options = [dynamic, dynamic | {"fused": True}, static]
    options.append(options[0] | {"per_channel": False})
    if cpu.saturates_int8:  # with VNNI, full range is as fast, and never worse
        options.append(options[-1] | {"reduce_range": False})
    return options


_FIELDS = "per_channel", "reduce_range", "operators", "fused", "keep_float"
SEARCH = replace(AUTO, variations=_variations)
RECIPES = (
    replace(DYNAMIC_INT8, fields=_FIELDS),
    replace(STATIC_INT8, fields=(*_FIELDS, "method")),
    SEARCH,
    *(Recipe(name, fields=_FIELDS) for name in PRESETS),
)


def is_static(settings: Quantization) -> bool:
    return settings.name == STATIC_INT8.name


def quantizer_settings(quantization: Quantization, cpu: Cpu) -> QuantizerSettings:
    # Dynamic int8 convolutions are several times slower than fp32 ones.
    operators = tuple(op for op in QuantizerSettings().operators if op not in ("Conv", "Transpose"))
    defaults = QuantizerSettings(
        reduce_range=cpu.saturates_int8,
        computed_products=False,
        refined=True,
        operators=operators,
    )
    overrides = quantization.model_dump(
        include=set(QuantizerSettings.model_fields), exclude_none=True
    )
    return PRESETS.get(quantization.name, defaults).replace(**overrides)


def preparation(
    settings: Quantization, calibration: object, source: Source, cpu: Cpu
) -> Iterator[tuple[str, dict[str, object]]]:
    """The steps before quantization, shared so that a search and its winner.yaml agree."""
    if settings.fused:
        yield "optimize:optimize", {"level": "O2", "source": source, "cpu": cpu}
    if is_static(settings):
        choices = {"method": settings.method, "operators": settings.operators}
        yield "calibrate:calibrate", {"calibration": calibration, **choices}
