"""Runs ONNX's own operator tests on TVM. `python -m support.onnx_cases [PATTERN]` prints them."""

import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

from infersweep.errors import JobError, UnsupportedError
from infersweep.onnx_file.flow import deciding_inputs
from infersweep.workers.isolation import isolated
from support.compiled import built

TYPES = ("float32", "int32", "int64", "bool")
SCHEMAS = onnx.defs.get_all_schemas()


@cache
def cases():
    """Those in the usual types that ONNX Runtime passes, each as a model, a feed and outputs."""
    onnxruntime.set_default_logger_severity(4)
    with warnings.catch_warnings(action="ignore"):
        every = collect_testcases()
    return {case.name: found for case in every if (found := _usable(case))}


def _usable(case):
    inputs, outputs = case.data_sets[0]
    arrays = (one for one in (*inputs, *outputs))
    if not all(isinstance(a, np.ndarray | np.generic) and a.dtype.name in TYPES for a in arrays):
        return None
    model, feed = onnx.ModelProto(), {}
    model.CopyFrom(case.model)
    names = [value.name for value in model.graph.input]
    sizes = deciding_inputs(model.graph, names)
    # As in a real model, later integer inputs and those that set a size are constants.
    for place, (name, array) in reversed(list(enumerate(zip(names, inputs, strict=True)))):
        if place and (array.dtype.kind == "i" or name in sizes):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
            del model.graph.input[place]
        else:
            feed[name] = np.asarray(array)
    try:
        model.ir_version = max(model.ir_version, 4)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        theirs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    except Exception:
        return None
    return (model, feed, outputs) if feed and _are_close(theirs, outputs) else None


def _are_close(actual, expected):
    return all(
        np.shape(a) == np.shape(b) and a.dtype == b.dtype and np.allclose(a, b, 1e-3, 1e-5, True)
        for a, b in zip(actual, expected, strict=True)
    )


def outcome(name):
    """`right`, `wrong`, `unsupported` with a reason that names an operator, or `raises`."""
    model, feed, expected = cases()[name]

    def run():
        with TemporaryDirectory() as scratch:
            return list(built(model, Path(scratch), feed).run(feed).values())

    try:
        return name, "right" if _are_close(isolated(run, 120), expected) else "wrong", ""
    except UnsupportedError as error:
        is_named = any(one.name in str(error).replace(".", " ").split() for one in SCHEMAS)
        return name, "unsupported" if is_named else "raises", str(error)
    except JobError as error:
        return name, "raises", str(error)


def outcomes(names):
    cases()
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        return list(pool.map(outcome, names))


if __name__ == "__main__":
    found = outcomes([name for name in cases() if re.search([*sys.argv, ""][1], name)])
    for row in found:
        if row[1] != "right":
            print(*row)
    print(dict(Counter(row[1] for row in found)))
