"""Rewrites quantized operators into the QDQ form: dequantize, compute in float, and quantize."""

import onnx

from infersweep_onnx.files import attributes_of
from infersweep_tvm.frontend.expansions.writer import Rule, Writer

_FLOAT, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def _floats(w: Writer, first: int, axis: int = 1) -> str:
    """The input at this place, with the scale and zero point that follow it."""
    return w.DequantizeLinear(*w.inputs[first : first + 3], axis=axis)


def _bias(w: Writer, bias: str) -> str:
    """It is in units of the input's scale times the weights'."""
    values, scale, scales = map(w.value, (bias, w.inputs[1], w.inputs[4]))
    if values is None or scale is None or scales is None:
        return bias and w.Mul(w.Cast(bias, to=_FLOAT), w.Mul(w.inputs[1], w.inputs[4]))
    return w.constant(values.astype(scale.dtype) * (scale * scales))


def _convolution(w: Writer) -> str:
    result = w.Conv(_floats(w, 0), _floats(w, 3, axis=0), _bias(w, w.inputs[8]), **w.settings)
    return w.QuantizeLinear(result, *w.inputs[6:8])


def _gemm(w: Writer) -> str | None:
    if w.settings.get("transA") or w.settings.get("alpha", 1) != 1:
        return None
    result = _dense(w, _floats(w, 0), w.inputs[3:6], 0 if w.settings.get("transB") else 1)
    result = w.Add(result, _bias(w, w.inputs[6])) if w.inputs[6] else result
    return w.QuantizeLinear(result, *w.inputs[7:9]) if w.inputs[7] else result


def _dense(w: Writer, value: str, weights: list[str], axis: int) -> str:
    """A product with weights that are transposed if their scales lie along axis 0."""
    if w.settings.get("transB"):
        stored = w.value(weights[0])
        turned = w.Transpose(weights[0]) if stored is None else stored.T
        return w.MatMul(value, w.DequantizeLinear(turned, *weights[1:], axis=1 - axis))
    return w.MatMul(value, w.DequantizeLinear(*weights, axis=axis))


def _float_gemm(w: Writer) -> str | None:
    """A Gemm on dequantized weights becomes a MatMul, which has the int8 kernel."""
    maker = w.facts.makers.get(w.inputs[1])
    is_plain = (
        not w.settings.get("transA")
        and w.settings.get("alpha", 1) == w.settings.get("beta", 1) == 1
    )
    if not (maker and maker.op_type == "DequantizeLinear" and is_plain):
        return None
    if (settings := attributes_of(maker)).get("block_size"):
        return None
    result = _dense(w, w.inputs[0], list(maker.input), settings.get("axis", 1) % 2)
    return w.Add(result, w.inputs[2]) if w.inputs[2] else result


def _binary(operator: str) -> Rule:
    def rule(w: Writer) -> str:
        result = getattr(w, operator)(_floats(w, 0), _floats(w, 3, axis=-1))
        return w.QuantizeLinear(result, *w.inputs[6:8])

    return rule


def _unary(operator: str) -> Rule:
    def rule(w: Writer) -> str | None:
        settings = dict(w.settings)
        if settings.pop("channels_last", 0) or settings.pop("opset", 13) < 13:
            return None
        return w.QuantizeLinear(getattr(w, operator)(_floats(w, 0), **settings), *w.inputs[3:5])

    return rule


def _concat(w: Writer) -> str:
    parts = (_floats(w, first) for first in range(2, len(w.node.input), 3))
    return w.QuantizeLinear(w.Concat(*parts, **w.settings), *w.inputs[:2])


def _on_integers(operator: str) -> Rule:
    """Exact, and slow. The usual case never gets here: see `_dynamically_quantized`."""

    def rule(w: Writer) -> str:
        def centred(place: int) -> str:
            value, zero = (
                name and w.Cast(name, to=_INT32) for name in w.inputs[place : place + 3 : 2]
            )
            if (
                zero
                and w.shape(w.inputs[place + 2])[:1] > (1,)
                and (operator == "Conv" or not place)
            ):
                is_vector = len(w.shape(w.inputs[place + 2])) == 1
                rank = len(w.shape(w.inputs[1])) if operator == "Conv" else 2
                zero = w.Reshape(zero, [-1, *[1] * (rank - 1)]) if is_vector else zero
            return w.Sub(value, zero) if zero else value

        return str(getattr(w, operator)(centred(0), centred(1), **w.settings))

    return rule


def _dynamically_quantized(w: Writer) -> str | None:
    """Finds Cast(MatMulInteger(DynamicQuantizeLinear(x), weights)) * (x's scale * the weights').

    The kernels then quantize x themselves, with finer scales than the file's one.
    """

    def made(name: str, *operators: str) -> onnx.NodeProto | None:
        maker = w.facts.makers.get(name)
        return maker if maker and maker.op_type in operators else None

    cast, scaling = made(w.inputs[0], "Cast"), made(w.inputs[1], "Mul")
    layer = cast and made(cast.input[0], "MatMulInteger", "ConvInteger")
    quantizer = layer and made(layer.input[0], "DynamicQuantizeLinear")
    if not (scaling and layer and quantizer) or layer.input[2:3] != quantizer.output[2:]:
        return None
    scales = [name for name in scaling.input if name != quantizer.output[1]]
    if len(scales) != 1 or (stored := w.value(scales[0])) is None or stored.ndim > 1:
        return None
    weights = layer.input[1], scales[0], *layer.input[3:]
    if layer.op_type == "MatMulInteger":
        return w.MatMul(quantizer.input[0], w.DequantizeLinear(*weights, axis=-1))
    dequantized = w.DequantizeLinear(*weights, axis=0)
    return (
        w.Conv(quantizer.input[0], dequantized, **attributes_of(layer))
        if stored.size == 1
        else None
    )


RULES: dict[str, Rule] = {
    "QLinearConv": _convolution,
    "QGemm": _gemm,
    "Gemm": _float_gemm,
    "QLinearConcat": _concat,
    "Mul": _dynamically_quantized,
    **{f"QLinear{name}": _binary(name) for name in ("MatMul", "Add", "Mul")},
    **{f"{name}Integer": _on_integers(name) for name in ("MatMul", "Conv")},
    **{
        f"QLinear{name}": _unary(name)
        for name in ("Sigmoid", "LeakyRelu", "Softmax", "GlobalAveragePool", "AveragePool")
    },
}
