"""Recipes: the values of `quantization`. A backend declares those that it can build."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from infersweep.base.hardware import FULL_RANGE_INT8, Cpu
from infersweep.manifest import Quantization
from infersweep.steps import Facts


@dataclass(frozen=True)
class Recipe:
    name: str
    lossy: bool = True
    """Whether it may change answers. A lossy job is recommended only once it has been scored."""
    calibrated: bool = False
    """Whether it needs examples. The backend then gets `request.calibration`."""
    fields: tuple[str, ...] | None = None
    """The keys under `quantization` that it honours; others are refused. None takes them all."""
    rank: int = 0
    """`contenders=true` tries a backend's highest-ranked recipe that can run. 0 is never tried."""
    starts_from: str = "none"
    """The `optimization` to use if the user named none. That alone also becomes a job."""
    variations: Callable[[bool, Cpu], Sequence[Mapping[str, object]]] | None = None
    """For a search: the settings to try, the likeliest first. The flag is set for a CNN."""
    may_calibrate: bool = False
    """Whether it does without examples, but gets `request.calibration` if the user gave some."""

    def candidates(self, given: Quantization, is_cnn: bool, cpu: Cpu) -> Iterator[Quantization]:
        """Its variations. A field that the user has set is not searched."""
        fixed = given.model_dump(exclude={"name", "budget"}, exclude_none=True)
        options = self.variations(is_cnn, cpu) if self.variations else ()
        yield from dict.fromkeys(Quantization.model_validate({**one, **fixed}) for one in options)


NONE = Recipe("none", lossy=False)
DYNAMIC_INT8 = Recipe("dynamic_int8", rank=1)
STATIC_INT8 = Recipe("static_int8", calibrated=True, rank=2)
AUTO = Recipe("auto", calibrated=True, rank=3, starts_from="exact")
STANDARD = NONE, DYNAMIC_INT8, STATIC_INT8, AUTO
"""These names mean the same on every backend. `dataclasses.replace` adapts one to a backend."""


def int8_facts(full_range: bool, saturates: bool) -> Facts:
    """What to report of signed int8 weights. `saturates` says that this CPU has no VNNI."""
    risk = (
        "This CPU has no VNNI, so full-range int8 products saturate: use "
        "quantization=dynamic_int8, or quantization.reduce_range=true."
    )
    facts = Facts(risk=risk if saturates else "", cpu_needs=(FULL_RANGE_INT8,))
    return facts if full_range else Facts()


def storage_only_note(runtime: str, precision: str) -> str:
    return f"{precision} halves the weights, but on this CPU {runtime} still computes in fp32."
