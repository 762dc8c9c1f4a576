"""Element-wise operators on vectors. TVM's own exp, erf and tanh call libm for each lane."""

import math
import operator
from collections.abc import Callable, Sequence

from infersweep_tvm.kernels.code import ROUND_TO_INTEGER, Code, lanes_of, splat
from infersweep_tvm.library import Expr, tirx

_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_EXP_TAYLOR = [1 / math.factorial(power) for power in range(7)]
# Abramowitz and Stegun 7.1.26: off by at most 1.5e-7.
_ERF_P, _ERF_A = 0.3275911, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
# A minimax fit by odd powers, which reaches 1 at its end.
_ERF_REACH = 2.7
_ERF_ODD = (
    1.1275894,
    -0.37158862,
    0.10517703,
    -0.020955816,
    2.7148211e-3,
    -2.0186009e-4,
    6.4592548e-6,
)


def exp(code: Code, x: Expr) -> Expr:
    """Accurate over the whole range, including denormal results."""
    lanes = lanes_of(x)
    fraction, n = _split_exp(code, clip(code, x, splat(-104.0, lanes), splat(89.0, lanes)))
    half = code.let(n >> 1)  # 2^n itself may not fit in a float
    # A zero factor keeps masked values from underflowing, which is slow.
    rest = tirx.Select(x <= -104.0, splat(0.0, lanes), _two_to(n - half))
    return fraction * _two_to(half) * rest


def quick_exp(code: Code, x: Expr) -> Expr:
    """An exp for terms of a sum. It returns 0 below -80, since denormals are very slow."""
    lanes = lanes_of(x)
    x = code.let(clip(code, x, splat(-87.0, lanes), splat(89.0, lanes)))
    fraction, n = _split_exp(code, x)
    return tirx.Select(x < -80.0, splat(0.0, lanes), fraction * _two_to(n))


def _split_exp(code: Code, x: Expr) -> tuple[Expr, Expr]:
    """Splits e^x into e^r 2^n. Only the low bits of n are valid, and only those are used."""
    x = code.let(x)
    shifted = code.let(x * math.log2(math.e) + ROUND_TO_INTEGER)
    n = code.let(shifted - ROUND_TO_INTEGER)
    r = code.let(n * (_LN2_HIGH - math.log(2)) + (n * -_LN2_HIGH + x))
    bits = tirx.reinterpret(str(x.ty).replace("float", "int"), shifted)
    return _polynomial(r, _EXP_TAYLOR), bits


def _two_to(n: Expr) -> Expr:
    return tirx.reinterpret(str(n.ty).replace("int", "float"), (n + 127) << 23)


def erf(code: Code, x: Expr) -> Expr:
    t = code.let(1.0 / (tirx.abs(x) * _ERF_P + 1.0))
    size = code.let(1.0 - _polynomial(t, _ERF_A) * t * quick_exp(code, code.let(x * x * -1.0)))
    return tirx.Select(x < 0.0, size * -1.0, size)


def rough_erf(code: Code, x: Expr) -> Expr:
    """Off by at most 2e-4, far less than an 8-bit step, in a third of the operations."""
    lanes = lanes_of(x)
    x = code.let(clip(code, x, splat(-_ERF_REACH, lanes), splat(_ERF_REACH, lanes)))
    return x * _polynomial(code.let(x * x), _ERF_ODD)


def sigmoid(code: Code, x: Expr) -> Expr:
    return 1.0 / (quick_exp(code, code.let(x * -1.0)) + 1.0)


def tanh(code: Code, x: Expr) -> Expr:
    near_zero = x * _polynomial(code.let(x * x), (1, -1 / 3, 2 / 15, -17 / 315))
    elsewhere = 1.0 - 2.0 / (quick_exp(code, code.let(x * 2.0)) + 1.0)
    return tirx.Select(tirx.abs(x) < 0.2, near_zero, elsewhere)


def clip(code: Code, x: Expr, low: Expr, high: Expr) -> Expr:
    return tirx.min(high, tirx.max(low, x))  # this argument order propagates NaN


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = splat(float(coefficients[-1]), lanes_of(x))
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + float(coefficient)
    return total


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda code, *arguments: function(*arguments)


def _propagating_nan(extreme: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    """TIR's max and min give their second argument if either is NaN."""

    def apply(code: Code, a: Expr, b: Expr) -> Expr:
        if not isinstance(b, tirx.Var):  # a constant, as in Clip
            return extreme(b, a)
        return tirx.Select(tirx.EQ(a, a), extreme(a, b), a)

    return apply


def _prelu(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < 0.0, x * slope, x)


OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": _plain(operator.add),
    "subtract": _plain(operator.sub),
    "multiply": _plain(operator.mul),
    "divide": _plain(operator.truediv),
    "maximum": _propagating_nan(tirx.max),
    "minimum": _propagating_nan(tirx.min),
    "abs": _plain(tirx.abs),
    "sqrt": _plain(tirx.sqrt),
    "negative": lambda code, x: x * -1.0,
    "square": lambda code, x: x * x,
    "nn.relu": lambda code, x: tirx.max(0.0, x),
    "nn.leakyrelu": _plain(_prelu),
    "clip": clip,
    "exp": exp,
    "erf": erf,
    "rough_erf": rough_erf,
    "identity": lambda code, x: x,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "nn.silu": lambda code, x: x * sigmoid(code, x),
    "nn.gelu": lambda code, x: x * 0.5 * (erf(code, code.let(x * math.sqrt(0.5))) + 1.0),
    "rough_nn.gelu": lambda code, x: x * (rough_erf(code, x * math.sqrt(0.5)) * 0.5 + 0.5),
    "nn.gelu_tanh": lambda code, x: (
        x * sigmoid(code, code.let((x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi)))
    ),
}
"""The element-wise operators, by Relax's name."""
