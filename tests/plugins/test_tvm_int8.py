"""TVM's int8: each inner step is exact, and the recipes stay near the float model."""

import json
import platform
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from infersweep.base.hardware import this_cpu
from infersweep.shipping import export
from infersweep_tvm.codegen.assembly import PIPELINE
from infersweep_tvm.kernels import steps
from infersweep_tvm.kernels.attention import Attention
from infersweep_tvm.kernels.code import bits_as, cast, splat
from infersweep_tvm.kernels.formula import Formula, Operand
from infersweep_tvm.kernels.integers import Integers, IntegerWeights
from infersweep_tvm.kernels.layout import Layout
from infersweep_tvm.kernels.product import Product
from infersweep_tvm.kernels.workload import Types, Workload
from infersweep_tvm.library import tirx, tvm
from infersweep_tvm.quantization.layers import rounded_weights
from infersweep_tvm.target import instruction_sets, llvm_target, processor_of, runnable_target
from support.compiled import built, lowered
from support.graphs import model_of

X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
STEPS = {
    "AVX-512 VNNI": (X86, "icelake-server", 0, "vpdpbusd"),
    "AVX-VNNI": (X86, "alderlake", 0, "vpdpbusd"),
    **{f"AVX-512BW, {n} words": (X86, "skylake-avx512", n, "vpmaddubsw") for n in (2, 4)},
    **{f"AVX2, {n} words": (X86, "haswell", n, "vpmaddubsw") for n in (1, 2, 4)},
    "AVX-512BW, any weights": (X86, "skylake-avx512", 0, "vpmaddwd"),
    "AVX2, any weights": (X86, "haswell", 0, "vpmaddwd"),
    "sdot": (ARM, "neoverse-n1", 0, "sdot"),
    "portable": (X86, "x86-64", 0, "paddd"),
}


def reference(name, dtype, lanes, *arguments):
    """What each instruction does, with its saturation, in operations that any CPU has."""
    *sums, a, b = arguments
    is_unsigned = "ub" in name or "busd" in name
    products = cast(bits_as(a, "uint8") if is_unsigned else a, "int32") * cast(b, "int32")
    group = 4 if sums else 2
    parts = (tirx.Shuffle([products], list(range(n, lanes * group, group))) for n in range(group))
    total = reduce(add, parts, *sums)
    if dtype == "int16":
        low, high = (splat(tirx.const(n, "int32"), lanes) for n in (-(2**15), 2**15 - 1))
        return cast(tirx.min(tirx.max(total, low), high), "int16")
    return total


def product_case(processor, words, rows, depth, columns, seed):
    """A kernel, its arguments, and the exact result. Some rows and columns are all extremes."""
    chance = np.random.default_rng(seed)
    weights = chance.integers(-128, 128, (1, depth, columns))
    weights[..., 0], weights[..., -1] = 127, -128
    values = rounded_weights(weights.astype("f"), words)[0] if words else weights.astype(np.int8)
    left, zero = chance.integers(0, 256, (rows, depth), np.uint8), int(chance.integers(256))
    left[0], left[rows // 2 + 1 :: 2] = 255, 0
    integers = Integers(steps.safe_words(values))
    assert integers.safe_words or not words
    kernel = Product(((rows, depth),), ((depth, 1),), columns, integers=integers)
    sizes = (left.size,), values.shape, (), rows * columns
    workload = Workload(kernel, Formula(), *sizes, Types(in_blocks=(0,)))
    schedule = random.Random(seed).choice(kernel.space(processor)) | {"threaded": 0}
    packed = kernel.pack(IntegerWeights(values, np.ones(columns, "f"), zero), schedule, processor)
    function = workload.function(schedule, processor, packed).with_attr("global_symbol", "product")
    arguments = np.append(left, np.full(64, 255, np.uint8)), packed.ravel(), np.zeros(sizes[3], "f")
    exact = (left.astype(int) - zero) @ values[0].astype(int)
    return function, arguments, exact.astype(np.float32).ravel()


SIZES = (
    st.integers(1, 20),
    st.integers(1, 150) | st.sampled_from([16, 48, 3072]),
    st.integers(1, 70),
)


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=5)
@given(*SIZES, st.integers(0, 999))
def test_each_step_equals_integer_arithmetic(name, rows, depth, columns, seed):
    triple, mcpu, words, _ = STEPS[name]
    target = llvm_target(mcpu, triple)
    needs = {*instruction_sets(target, with_int8=True)}
    runs_here = triple.startswith(platform.machine()) and needs <= {*this_cpu().instruction_sets}
    with pytest.MonkeyPatch.context() as patch:
        if not runs_here:
            patch.setattr(steps, "instruction", reference)
        case = product_case(processor_of(target, 1), words, rows, depth, columns, seed)
    function, arguments, exact = case
    own = llvm_target(mcpu) if runs_here else runnable_target(None, this_cpu())
    tensors = list(map(tvm.runtime.tensor, arguments))
    tirx.build(function, own, PIPELINE)["product"](*tensors)
    np.testing.assert_array_equal(tensors[-1].numpy(), exact)


@pytest.mark.parametrize("name", STEPS)
def test_each_step_compiles_to_its_instruction(name):
    triple, mcpu, words, mnemonic = STEPS[name]
    target = llvm_target(mcpu, triple)
    function, *_ = product_case(processor_of(target, 1), words, 5, 64, 32, seed=0)
    assert mnemonic in tirx.build(function, target, PIPELINE).inspect_source("asm")


CALLER = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
typedef struct { void *data; int device, id, ndim; uint8_t code, bits; uint16_t lanes;
                 int64_t *shape, *strides; uint64_t offset; } Tensor;
typedef struct { int32_t type, padding; void *value; } Any;
int __tvm_ffi_product(void *, Any *, int, Any *);
int main(int count, char **sizes) {
    Tensor tensors[3]; Any given[3], result = {0}; int64_t shapes[3], one = 1;
    for (int n = 0; n < 3; n++) {
        shapes[n] = atol(sizes[n + 1]);
        void *data = aligned_alloc(64, shapes[n] * 4 + 64);
        if (!fread(data, n ? 4 : 1, shapes[n], stdin)) return 2;
        tensors[n] = (Tensor){data, 1, 0, 1, n ? 2 : 1, n ? 32 : 8, 1, &shapes[n], &one, 0};
        given[n] = (Any){7, 0, &tensors[n]};
    }
    if (__tvm_ffi_product(0, given, 3, &result)) return 1;
    return !fwrite(tensors[2].data, 4, shapes[2], stdout);
}
"""


@pytest.mark.real
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user and a cross compiler")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 4, 4), (13, 147, 37), (7, 3072, 64)])
def test_sdot_is_exact_under_qemu(tmp_path, rows, depth, columns):
    target = llvm_target("neoverse-n1", ARM)
    function, arguments, exact = product_case(processor_of(target, 1), 0, rows, depth, columns, 1)
    tirx.build(function, target, PIPELINE).write_to_file(str(tmp_path / "product.o"))
    (tmp_path / "caller.c").write_text(CALLER)
    link = f"{ARM}-gcc", "-static", "-Wl,--unresolved-symbols=ignore-all", "caller.c", "product.o"
    subprocess.run(link, cwd=tmp_path, check=True)
    command = (
        "qemu-aarch64",
        "-cpu",
        "neoverse-n1",
        tmp_path / "a.out",
        *(str(a.size) for a in arguments),
    )
    written = subprocess.check_output(command, input=b"".join(a.tobytes() for a in arguments))
    np.testing.assert_array_equal(np.frombuffer(written, "f"), exact)


@given(st.integers(0, 999), st.sampled_from([1, 2, 4]), st.integers(1, 80))
def test_rounded_weights_keep_the_bound_and_one_more_breaks_it(seed, words, depth):
    runs = np.random.default_rng(seed).standard_cauchy((2, depth, 5)).astype("f")
    values, scales = rounded_weights(runs, words)
    assert steps.safe_words(values) >= (words if depth % (4 * words) == 0 else 1)
    assert (np.abs(values * scales - runs) <= scales * 0.501).all()
    if depth > 1:
        values[0, :2, 0] = -65, -64
        assert steps.safe_words(values) == 0


def test_a_hidden_instruction_set_is_not_used():
    cpu = this_cpu()
    hidden = replace(
        cpu, instruction_sets=tuple(n for n in cpu.instruction_sets if "vnni" not in n)
    )
    assert processor_of(runnable_target(None, hidden), 1).dot != "vnni"


def integer_kernels(program):
    return [one for one in program.launches if isinstance(one.weights, IntegerWeights)]


def qdq_model(folder, form):
    """A small residual network, as ONNX Runtime's quantizer writes it in that form."""
    from onnxruntime import quantization as q

    model = model_of(
        "float[1, 3, 19, 21] x",
        "c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1, b1) r = Relu(c)",
        "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)",
        "d = Conv<pads=[1,1,1,1], group=22>(p, w2) e = Conv(d, w3) s = Add(e, p)",
        "a, b = Split<axis=1, num_outputs=2>(s) f = Conv<pads=[1,1,1,1]>(b, w4)",
        "j = Concat<axis=1>(a, f)",
        "g = GlobalAveragePool(j) h = Flatten(g) y = Gemm<transB=1>(h, w5, b5)",
        w1=(22, 3, 3, 3),
        b1=(22,),
        w2=(22, 1, 3, 3),
        w3=(22, 22, 1, 1),
        w4=(11, 11, 3, 3),
        w5=(20, 22),
        b5=(20,),
    )
    feed = {"x": np.random.default_rng(0).standard_normal((1, 3, 19, 21), "f")}
    onnx.save(model, plain := folder / "float.onnx")
    if form == "dynamic":
        q.quantize_dynamic(plain, folder / "int8.onnx", weight_type=q.QuantType.QUInt8)
    else:
        reader = type("Reader", (), {"get_next": lambda _, feeds=[None, feed]: feeds.pop()})()
        signed = q.QuantType.QInt8 if form == "signed QDQ" else q.QuantType.QUInt8
        layout = q.QuantFormat.QOperator if form == "QLinear" else q.QuantFormat.QDQ
        options = {"per_channel": True, "reduce_range": True, "activation_type": signed}
        q.quantize_static(plain, folder / "int8.onnx", reader, layout, **options)
    return onnx.load(folder / "int8.onnx"), feed


@pytest.mark.parametrize(
    ("form", "kernels"), [("QDQ", 4), ("signed QDQ", 4), ("QLinear", 4), ("dynamic", 1)]
)
def test_a_quantized_file_runs_on_the_int8_kernels(tmp_path, form, kernels):
    model, feed = qdq_model(tmp_path, form)
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, feed)
    (ours,) = built(model, tmp_path / "built", feed).run(feed).values()
    np.testing.assert_allclose(ours, theirs, atol=0.02 * np.abs(theirs).max())
    assert len(integer_kernels(lowered(model, tmp_path))) == kernels


@pytest.fixture
def texts(tmp_path, models):
    words = "good bad film plot the a is was not very dull fine".split()  # noqa: SIM905
    for name, seed in ("dataset", 0), ("calibration", 1):
        chance = random.Random(seed)
        rows = (" ".join(chance.choices(words, k=chance.randint(3, 12))) for _ in range(24))
        (tmp_path / f"{name}.tsv").write_text("text\n" + "\n".join(rows))
    paths = (f"{name}.path={tmp_path}/{name}.tsv" for name in ("dataset", "calibration"))
    return f"model.source={models}/embedder", "input_shape=1x15", "backend=tvm", *paths


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.real
def test_dynamic_int8_stays_near_and_adds_no_pass(sweep, texts, tmp_path, is_calibrated):
    results = sweep(*texts[: 4 + is_calibrated], "quantization=none,dynamic_int8", "profile=true")
    assert 0.99 < results["tvm-dynamic_int8"].metrics["agreement"] < 1
    assert ("calibration_examples" in results["tvm-dynamic_int8"].metrics) == is_calibrated
    passes = [
        (tmp_path / f"out/{job}/profiling/operators.csv").read_text().count("elementwise_")
        for job in ("tvm", "tvm-dynamic_int8")
    ]
    assert passes[0] == passes[1]


def test_smoothing_saves_a_layer_whose_input_has_an_outlier(sweep, tmp_path):
    weights = np.random.default_rng(0).standard_normal((64, 32), "f")
    weights[5] /= 3000
    onnx.save(model_of("float[6, 64] x", "y = MatMul(x, w)", w=weights), tmp_path / "net.onnx")
    for seed, name in enumerate(["dataset", "calibration"]):
        x = np.random.default_rng(seed).standard_normal((60, 64), "f")
        np.savez(tmp_path / f"{name}.npz", x=x * np.where(np.arange(64) == 5, 300, 1))
    given = f"model.source={tmp_path}/net.onnx", f"dataset.path={tmp_path}/dataset.npz"
    int8 = "backend=tvm", "quantization=dynamic_int8"
    assert not sweep(*given, *int8)["tvm-dynamic_int8"].meets_goal
    calibration = f"calibration.path={tmp_path}/calibration.npz"
    assert sweep(*given, *int8, calibration, folder="smooth")["tvm-dynamic_int8"].meets_goal


def test_static_int8_leaves_a_harmful_convolution_in_float(sweep, tmp_path):
    """The last layer reads the small difference of two large channels."""
    chance = np.random.default_rng(0)
    twins = chance.standard_normal((8, 16, 1, 1), "f")
    near = np.concatenate([twins, twins + chance.standard_normal(twins.shape, "f") / 500])
    model = model_of(
        "float[1, 8, 12, 12] x",
        "[first] a = Conv<pads=[1,1,1,1]>(x, w1) r = Relu(a) [second] b = Conv(r, w2)",
        "[third] y = Conv(b, w3)",
        w1=(16, 8, 3, 3),
        w2=near,
        w3=np.hstack([np.eye(8), -np.eye(8)]).astype("f")[..., None, None] * 100,
    )
    onnx.save(model, tmp_path / "net.onnx")
    for name in "dataset", "calibration":
        np.savez(tmp_path / f"{name}.npz", x=chance.standard_normal((8, 8, 12, 12), "f"))
    paths = (f"{name}.path={tmp_path}/{name}.npz" for name in ("dataset", "calibration"))
    given = f"model.source={tmp_path}/net.onnx", *paths, "backend=tvm", "quantization=static_int8"
    result = sweep(*given)["tvm-static_int8"]
    assert (result.meets_goal, result.metrics["layers_quantized"]) == (True, 1)
    assert "left 2 layers in float" in " ".join(result.notes)


@pytest.mark.real
def test_int8_is_tuned_and_its_export_asks_for_its_instructions(sweep, texts, tmp_path):
    results = sweep(*texts, "quantization=dynamic_int8", "tuning.trials=12")
    (job,) = (name for name in results if name.startswith("tvm"))
    metrics = results[job].metrics
    assert (metrics["tuning_trials_run"], metrics["tuning_trials_failed"]) == (12, 0)
    export(tmp_path / "out" / job, shipped := tmp_path / "shipped")
    subprocess.run([sys.executable, shipped / "run.py", "good film"], check=True)
    needs = json.loads((shipped / "pipeline.json").read_text())["cpu_needs"]
    assert {name for name in this_cpu().instruction_sets if name.endswith("_vnni")} <= {*needs}


@pytest.mark.parametrize(("length", "depth"), [(32, 32), (77, 50), (509, 64)])
def test_attention_in_bytes_keeps_a_thin_attention_and_its_mask(monkeypatch, length, depth):
    """One key takes over half of each softmax. The others' weights round to little or nothing."""
    chance = np.random.default_rng(length)
    q, k, v = chance.normal(0, 0.2, (3, 2, length, depth)).astype("f")
    bias = np.r_[7, np.zeros(length - 3), -np.inf, -np.inf].astype("f")
    v[:, 1:] += 1
    shapes = q.shape, (2, depth, length), v.shape
    queries, keys, values = (Layout.dense((1, *shape)) for shape in shapes)
    scores = Formula((Operand((), 1, 0),), (("add", (0, 1)),))
    kernel = Attention(queries, keys, values, scores, integers=True)
    target = runnable_target(None, this_cpu())
    processor = replace(processor_of(target, 1), dot="vnni")
    if processor != processor_of(target, 1):
        monkeypatch.setattr(steps, "instruction", reference)
    workload = Workload(kernel, Formula(), (q.size,) * 3 + (length,), None, (), q.size)
    function = workload.function(kernel.default(processor), processor, None)
    arrays = q, k.swapaxes(1, 2), v, bias, np.zeros_like(q)
    tensors = [tvm.runtime.tensor(one.ravel()) for one in arrays]
    tirx.build(function.with_attr("global_symbol", "attend"), target, PIPELINE)["attend"](*tensors)
    exact = softmax(q @ k.swapaxes(1, 2) + bias, -1) @ v
    errors = tensors[-1].numpy().reshape(length, 2, depth).swapaxes(0, 1) - exact
    assert 1e-4 < np.abs(errors).max() < 0.02
