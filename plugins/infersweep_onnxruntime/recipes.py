"""The parameters behind each name of the `quantization` group."""

from collections.abc import Iterator

from infersweep.base.hardware import Cpu
from infersweep.manifest import Quantization, Record
from infersweep.model.source import Source


class Recipe(Record):
    """The defaults are Optimum's."""

    signed_weights: bool = True
    per_channel: bool = True
    reduce_range: bool = False
    refined: bool = False
    """Whether to add our own: a scale for each row of a table, and norms' outliers tamed."""
    keep_float: tuple[str, ...] = ()
    computed_products: bool = True
    """Whether a MatMul without weights, as in attention, is quantized too."""
    operators: tuple[str, ...] = (
        *("MatMul", "Attention", "LSTM", "Gather", "EmbedLayerNormalization"),
        *("Conv", "Transpose"),
    )

    @property
    def full_range(self) -> bool:
        """Unsigned weights take a path that cannot saturate."""
        return self.signed_weights and not self.reduce_range


PRESETS = {
    "arm64": Recipe(),
    "avx2": Recipe(signed_weights=False),
    "avx512": Recipe(),
    "avx512_vnni": Recipe(),
}


def recipe_for(quantization: Quantization, cpu: Cpu) -> Recipe:
    # Dynamic int8 convolutions are several times slower than fp32 ones.
    operators = tuple(op for op in Recipe().operators if op not in ("Conv", "Transpose"))
    ours = Recipe(
        reduce_range=cpu.saturates_int8,
        computed_products=False,
        refined=True,
        operators=operators,
    )
    overrides = quantization.model_dump(include=set(Recipe.model_fields), exclude_none=True)
    return PRESETS.get(quantization.name, ours).replace(**overrides)


def preparation(
    settings: Quantization, calibration: object, source: Source, cpu: Cpu
) -> Iterator[tuple[str, dict[str, object]]]:
    """The rewrites before the rounding. A search and its winner.yaml must agree on them."""
    if settings.fused:
        yield "optimize:optimize", {"level": "O2", "source": source, "cpu": cpu}
    if settings.calibrated:
        choices = {"method": settings.method, "operators": settings.operators}
        yield "calibrate:calibrate", {"calibration": calibration, **choices}
