"""Rewrites single operators that TVM lacks, gets wrong, or would copy for."""

import math
from collections.abc import Callable

import numpy as np
from onnx import helper

from infersweep_tvm.frontend.expansions.writer import Rule, Writer

_UNUSUAL_COORDINATES = (b"half_pixel_symmetric", b"tf_crop_and_resize")


def _lp_normalization(w: Writer) -> str:
    x, is_l2 = w.inputs[0], w.settings.get("p", 2) == 2
    total = w.reduced("ReduceSum", w.Mul(x, x) if is_l2 else w.Abs(x), [w.settings.get("axis", -1)])
    smallest = np.finfo(w.dtype(x)).tiny  # so that a row of zeros stays so
    return w.Div(x, w.Max(w.Sqrt(total) if is_l2 else total, smallest))


def _resize(w: Writer) -> str | None:
    """Interpolation is linear along each axis, so its matrix is what it makes of an identity."""
    x, mode = w.inputs[0], w.settings.get("mode", b"nearest")
    constants = [w.value(name) for name in w.inputs[1:4]]
    if any(name and value is None for name, value in zip(w.inputs[1:4], constants, strict=True)):
        return None
    before, after = w.shape(x), w.shape(w.node.output[0])
    is_usual = len(before) == 4 and before[:2] == after[:2] and not w.settings.keys() & {"axes"}
    is_usual &= w.settings.get("coordinate_transformation_mode") not in _UNUSUAL_COORDINATES
    is_whole = all(b and a % b == 0 for a, b in zip(after, before, strict=True))
    if is_usual and is_whole and mode != b"cubic":  # TVM's own is right for these, and faster
        return None
    if w.settings.get("extrapolation_value") or w.dtype(x) != np.float32:
        raise w.unsupported("with an extrapolation value, or in this type")
    rank, (roi, scales, sizes) = len(before), constants
    axes = [axis % rank for axis in w.settings.get("axes", range(rank))]
    if (policy := w.settings.get("keep_aspect_ratio_policy")) not in (
        None,
        b"stretch",
    ) and sizes is not None:
        ratios = sizes / np.take(before, axes)
        scales, sizes = (
            np.full(len(axes), ratios.min() if policy == b"not_larger" else ratios.max(), "f"),
            None,
        )
    for place, axis in enumerate(axes):
        part = (
            None
            if roi is None or not roi.size
            else np.array([0, roi[place], 1, roi[place + len(axes)]], roi.dtype)
        )
        by_scale = sizes is None or not sizes.size
        if by_scale and policy in (None, b"stretch"):
            wanted = [np.array([1, scales[place]], "f"), None]  # type: ignore[index]
        else:
            wanted = [None, np.array([before[axis], after[axis]])]
        identity = np.eye(before[axis], dtype=np.float32)
        matrix = w.by_onnx_runtime(
            identity, part, *wanted, axes=None, keep_aspect_ratio_policy=None
        )
        if mode == b"nearest" and matrix.any(0).all():
            x = x if np.array_equal(matrix, identity) else w.Gather(x, matrix.argmax(0), axis=axis)
        elif not np.array_equal(matrix, identity):
            last = (
                [*range(axis), rank - 1, *range(axis + 1, rank - 1), axis]
                if axis < rank - 1
                else [*range(rank)]
            )
            x = w.Transpose(w.MatMul(w.Transpose(x, perm=last), matrix), perm=last)
    return w.Identity(x)


def _moving(data_inputs: int, is_needed: Callable[[Writer], object] = lambda _: True) -> Rule:
    """For an operator that only moves its first inputs' values: a gather of where each goes."""

    def rule(w: Writer) -> str | None:
        data, others = w.node.input[:data_inputs], w.node.input[data_inputs:]
        constants = list(map(w.value, others))
        if not is_needed(w):
            return None
        shapes = list(map(w.shape, data))
        ends = np.cumsum([0, *map(math.prod, shapes)])
        if (
            any(name and value is None for name, value in zip(others, constants, strict=True))
            or ends[-1] > 2**24
        ):
            raise w.unsupported("with settings that depend on the data, or on so large an input")
        places = (
            np.arange(a, b, dtype="f").reshape(s)
            for a, b, s in zip(ends, ends[1:], shapes, strict=False)
        )
        origins = w.by_onnx_runtime(*places, *constants).astype(np.int64)
        return w.Gather(w.Concat(*(w.Reshape(name, [-1]) for name in data), axis=0), origins)

    return rule


def _pads_oddly(w: Writer) -> object:
    pads = w.value(w.inputs[1])
    return (
        w.settings.get("mode", b"constant") != b"constant" and pads is not None and (pads < 0).any()
    )


def _power(w: Writer) -> str | None:
    """TVM raises only floats, and only to a power of their own type."""
    if not w.facts.types.keys() >= {*w.inputs[:2]}:
        return None
    if (base := w.dtype(w.inputs[0])) == w.dtype(w.inputs[1]) and base.kind == "f":
        return None
    wide = helper.np_dtype_to_tensor_dtype(base if base.kind == "f" else np.dtype(float))
    result = w.Pow(*(w.Cast(name, to=wide) for name in w.inputs[:2]))
    return w.Cast(result, to=helper.np_dtype_to_tensor_dtype(base))


def _dropout(w: Writer) -> list[str] | None:
    if w.inputs[2] and (w.value(w.inputs[2]) is None or w.value(w.inputs[2])):
        raise w.unsupported("in training mode")
    return (
        [w.inputs[0], w.constant(np.ones(w.shape(w.inputs[0]), bool))]
        if w.node.output[1:]
        else None
    )


def _bit_shift(w: Writer) -> str | None:
    """A shift by the type's width or more is undefined in LLVM, and gives 0 in ONNX."""
    x, shift, kind = *w.inputs[:2], w.dtype(w.inputs[0])
    zero, last = np.zeros((), kind), np.array(8 * kind.itemsize - 1, kind)
    inside = w.Min(w.Max(shift, zero), last)
    shifted = w.BitShift(x, inside, **w.settings)
    keeps_sign = kind.kind == "i" and w.settings["direction"] == b"RIGHT"
    beyond = w.BitShift(x, last, **w.settings) if keeps_sign else zero
    return w.Where(w.Equal(inside, shift), shifted, beyond)


def _extreme(w: Writer) -> str | None:
    """TVM leaves the maximum of no values unset."""
    known, axes = w.facts.types.get(w.inputs[0]), w.value(w.inputs[1])
    if not (
        known and any(dim.HasField("dim_value") and not dim.dim_value for dim in known.shape.dim)
    ):
        return None
    empty = np.empty(w.shape(w.inputs[0]), w.dtype(w.inputs[0]))
    return w.constant(w.by_onnx_runtime(empty, *[] if axes is None else [axes]))


def _refusing(how: str, is_wrong: Callable[[Writer], object]) -> Rule:
    """For the cases that TVM would compile, and get wrong."""

    def rule(w: Writer) -> None:
        if is_wrong(w):
            raise w.unsupported(how)

    return rule


def _is_same_and_dilated(w: Writer) -> object:
    return (
        w.settings.get("auto_pad", b"").startswith(b"SAME")
        and max(w.settings.get("dilations", [1])) > 1
    )


RULES: dict[str, Rule] = {
    "LpNormalization": _lp_normalization,
    "Resize": _resize,
    "Pow": _power,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "Dropout": _dropout,
    "BitShift": _bit_shift,
    "Pad": _moving(1, _pads_oddly),
    "SpaceToDepth": _moving(1, lambda w: w.settings.get("mode") == b"CRD"),
    "ReverseSequence": _moving(1),
    "TensorScatter": _moving(2),
    "AveragePool": _refusing("with dilations and SAME padding", _is_same_and_dilated),
    "ConvTranspose": _refusing("with output_shape", lambda w: "output_shape" in w.settings),
    "Mod": _refusing(
        "of floats without fmod",
        lambda w: not w.settings.get("fmod") and w.dtype(w.inputs[0]).kind == "f",
    ),
}
