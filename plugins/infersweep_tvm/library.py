"""Imports TVM with torch hidden: TVM would import it, and the two can crash in one process."""

from typing import Any, TypeAlias

from infersweep.serving.host import hiding

with hiding("torch"):
    import tvm
    import tvm_ffi
    from tvm import relax, s_tir, tirx
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter, _get_convert_map

Expr: TypeAlias = Any
"""A TIR expression, or a Python number where the value is known."""

__all__ = [
    "Expr",
    "ONNXGraphImporter",
    "imported_operators",
    "relax",
    "s_tir",
    "tirx",
    "tvm",
    "tvm_ffi",
]


def imported_operators() -> set[str]:
    return set(_get_convert_map())
