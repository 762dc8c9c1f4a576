"""What every backend reports of its int8 and half-precision artifacts, in the same words."""

from infersweep.base.hardware import FULL_RANGE_INT8
from infersweep.steps import Facts


def int8_facts(full_range: bool, saturates: bool) -> Facts:
    """For an artifact with signed int8 weights, built on a CPU that `saturates` or not."""
    risk = (
        "This CPU has no VNNI, so full-range int8 products saturate: use "
        "quantization=dynamic_int8, or quantization.reduce_range=true."
    )
    return (
        Facts(risk=risk if saturates else "", cpu_needs=(FULL_RANGE_INT8,))
        if full_range
        else Facts()
    )


def halved_only(runtime: str, precision: str) -> str:
    return f"{precision} halves the weights, but on this CPU {runtime} still computes in fp32."
