"""Each kernel family against ONNX Runtime, on odd sizes, with any schedule of its space."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from infersweep.errors import UnsupportedError
from infersweep.onnx_file import graph_inputs
from infersweep.serving.tensors import RefusedError
from infersweep_tvm.codegen.assembly import assemble, compile_module
from infersweep_tvm.session import TvmSession
from infersweep_tvm.target import Processor, llvm_target, processor_of
from support.compiled import lowered
from support.graphs import declare, model_of

AVX2, AVX512 = Processor(8, 16, threads=2), Processor(16, 32, threads=3)
PROCESSORS = pytest.mark.parametrize("processor", [AVX2, AVX512], ids=["avx2", "avx512"])
SEEDS = st.integers(0, 999)
FEW = settings(max_examples=12)


def check(model, processor=AVX2, seed=0, wanted=lambda schedule: True, scale=1):
    """Seed 0 takes the default schedules. Gives the kernels' names, and `stock` for TVM's own."""
    numbers, chance = np.random.default_rng(seed), random.Random(seed)
    feed = {
        name: (numbers.standard_normal(spec.dims) * scale).astype(spec.dtype)
        for name, spec in graph_inputs(model.graph).items()
    }
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    with TemporaryDirectory() as scratch:
        program = lowered(model, Path(scratch))
        spaces = {
            launch.workload.name: list(filter(wanted, launch.workload.kernel.space(processor)))
            for launch in program.launches
        }
        schedules = {name: chance.choice(space) for name, space in spaces.items() if space and seed}
        assemble(Path(scratch), [program], schedules, llvm_target(), processor)
        actual = TvmSession(Path(scratch), threads=1).run(feed)
    for ours, theirs in zip(actual.values(), expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=3e-5 * np.abs(theirs).max() + 1e-6)
    names = (step.workload.name if step in program.launches else "stock" for step in program.steps)
    return [name.partition("_")[0] for name in names]


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@st.composite
def windows(draw, dilated=True):
    size, strides = draw(pairs(1, 5)), draw(pairs(1, 3))
    dilations = draw(pairs(1, 2)) if dilated else [1, 1]
    pads = [draw(st.integers(0, extent - 1)) for extent in size * 2]
    image = [
        draw(st.integers(0, 17)) + (k - 1) * d + 1 for k, d in zip(size, dilations, strict=True)
    ]
    text = f"kernel_shape={size}, strides={strides}, pads={pads}"
    return size, image, text + (f", dilations={dilations}" if dilated else "")


@PROCESSORS
@FEW
@given(
    windows(), st.integers(1, 3), st.integers(1, 3), st.integers(1, 20), st.integers(2, 70), SEEDS
)
def test_convolution(processor, window, batch, groups, channels, filters, seed):
    size, image, attributes = window
    model = model_of(
        declare(x=(batch, groups * channels, *image)),
        f"c = Conv<group={groups}, {attributes}>(x, w, b)",
        "y = Relu(c)",
        w=(groups * filters, channels, *size),
        b=(groups * filters,),
    )
    assert check(model, processor, seed).count("convolution") == 1


@PROCESSORS
@FEW
@given(pairs(5, 23), pairs(0, 2), st.integers(1, 2), st.integers(5, 40), st.integers(1, 70), SEEDS)
def test_winograd_with_a_residual(processor, image, pads, batch, channels, filters, seed):
    out = [size + 2 * pad - 2 for size, pad in zip(image, pads, strict=True)]
    model = model_of(
        declare(x=(batch, channels, *image), r=(batch, filters, *out)),
        f"c = Conv<pads={pads * 2}>(x, w)",
        "y = Sub(c, r)",
        w=(filters, channels, 3, 3),
    )
    check(model, processor, seed + 1, wanted=lambda schedule: "winograd" in schedule)


@PROCESSORS
@FEW
@given(windows(), st.integers(1, 2), st.integers(2, 40), SEEDS)
def test_depthwise_convolution(processor, window, batch, channels, seed):
    size, image, attributes = window
    model = model_of(
        declare(x=(batch, channels, *image)),
        f"c = Conv<group={channels}, {attributes}>(x, w)",
        "y = HardSwish(c)",
        w=(channels, 1, *size),
    )
    assert check(model, processor, seed).count("sliding") == 1


POOLS = ["MaxPool<", "MaxPool<ceil_mode=1, ", "AveragePool<", "AveragePool<count_include_pad=1, "]


@PROCESSORS
@FEW
@given(windows(dilated=False), st.sampled_from(POOLS), st.integers(1, 20), SEEDS)
def test_pooling(processor, window, pool, channels, seed):
    _, image, attributes = window
    model = model_of(declare(x=(2, channels, *image)), f"y = {pool}{attributes}>(x)")
    assert "sliding" in check(model, processor, seed)


@PROCESSORS
@FEW
@given(
    st.integers(1, 3),
    st.integers(1, 60),
    st.sampled_from([1, 7, 256, 384]),
    st.integers(1, 150),
    SEEDS,
)
def test_dense_and_batched_products(processor, batch, rows, depth, columns, seed):
    model = model_of(
        declare(x=(batch, rows, depth), z=(2, 1, 5, columns)),
        "h = MatMul(x, w)",
        "a = Add(h, b)",
        "t = Transpose<perm=[0, 1, 3, 2]>(z)",
        "y = MatMul(a, t)",
        w=(depth, columns),
        b=(columns,),
    )
    assert check(model, processor, seed).count("product") == 2


@PROCESSORS
@FEW
@given(pairs(1, 3), pairs(1, 40), pairs(1, 36), SEEDS)
def test_attention(processor, outer, lengths, depths, seed):
    (batch, heads), (queries, keys) = outer, lengths
    model = model_of(
        declare(
            q=(batch, queries, heads, depths[0]),
            k=(batch, keys, heads, depths[0]),
            v=(batch, heads, keys, depths[1]),
            mask=(batch, 1, 1, keys),
        ),
        "qt = Transpose<perm=[0, 2, 1, 3]>(q)",
        "kt = Transpose<perm=[0, 2, 3, 1]>(k)",
        "qs = Mul(qt, scale)",
        "s = MatMul(qs, kt)",
        "m = Add(s, mask)",
        "p = Softmax(m)",
        "o = MatMul(p, v)",
        "y = Transpose<perm=[0, 2, 1, 3]>(o)",
        scale=np.float32(0.3),
    )
    assert check(model, processor, seed) == ["attention"]


@PROCESSORS
@FEW
@given(
    st.lists(st.integers(1, 9) | st.just(77), min_size=3, max_size=3),
    st.permutations(range(3)),
    st.integers(0, 2),
    st.booleans(),
)
def test_reductions_in_any_layout(processor, shape, order, axis, keep):
    assume(shape[order[-1]] > 2)
    model = model_of(
        declare(x=shape),
        f"t = Transpose<perm={order}>(x)",
        f"a = Softmax<axis={axis}>(t)",
        "b = LayerNormalization(t, g, g)",
        f"c = ReduceMean<keepdims={int(keep)}>(t, one)",
        f"d = ReduceMean<keepdims={int(keep)}>(t, two)",
        f"e = Concat<axis={axis}>(t, a)",
        outputs="a b c d e",
        g=(shape[order[-1]],),
        one=[axis],
        two=[axis, axis - 1],
    )
    assert "stock" not in check(model, processor)


@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_activations(scale):
    names = [
        "Erf",
        "Tanh",
        "Sigmoid",
        "Gelu",
        'Gelu<approximate="tanh">',
        "LeakyRelu",
        "Neg",
        "Abs",
    ]
    lines = [f"y{number} = {name}(x)" for number, name in enumerate(names)]
    outputs = " ".join(f"y{number}" for number in range(len(names)))
    model = model_of(declare(x=(3, 101)), *lines, outputs=outputs, opset=20)
    assert set(check(model, scale=scale)) == {"elementwise"}


@PROCESSORS
def test_squeeze_and_excite_scales_inside_the_next_convolution(processor):
    model = model_of(
        declare(x=(2, 3, 9, 7)),
        "c = Conv(x, w0)",
        "m = GlobalAveragePool(c)",
        "f = Conv(m, w1)",
        "g = HardSigmoid(f)",
        "s = Mul(c, g)",
        "p = Conv(s, w2)",
        "y = GlobalAveragePool(p)",
        w0=(20, 3, 3, 3),
        w1=(20, 20, 1, 1),
        w2=(9, 20, 1, 1),
    )
    assert "elementwise" not in check(model, processor)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_clip_and_sum_fuse_into_the_convolution(mode):
    model = model_of(
        declare(x=(1, 3, 9, 8), r=(1, 5, 5, 4)),
        f'c = Conv<auto_pad="{mode}", strides=[2, 2]>(x, w)',
        "s = Sum(c, r, r)",
        "k = Clip(s, low, high)",
        "y = Max(k, r)",
        w=(5, 3, 4, 3),
        low=np.float32(0),
        high=np.float32(6),
    )
    assert check(model) == ["convolution", "elementwise"]  # the second restores the layout


def mixed_model():
    return model_of(
        declare(x=(2, 6, 40, 33)),
        "n = BatchNormalization(x, g, g, g, variance)",
        "c = Conv<pads=[1, 1, 1, 1]>(n, w)",
        'r = Resize<mode="nearest">(c, , scales)',
        "a, b = Split<axis=1, num_outputs=2>(r)",
        'p = Pad<mode="reflect">(a, pads)',
        "s = Sin(p)",
        "t = ConvTranspose<strides=[2, 2]>(b, wt)",
        "y = ReduceMax(t, axes)",
        "z = CumSum(s, last)",
        outputs="y z",
        g=(6,),
        variance=np.ones(6, np.float32),
        w=np.full((8, 6, 3, 3), 0.02, np.float32),
        wt=(4, 3, 2, 2),
        scales=np.float32([1, 1, 2, 2]),
        axes=[2],
        pads=[0, 0, 1, 2, 0, 0, 3, 0],
        last=np.int64(3),
    )


def test_operators_without_a_kernel_of_ours_are_right_and_threaded(tmp_path):
    assert {"stock", "convolution"} < set(check(mixed_model(), AVX512))
    program = lowered(model_of(declare(x=(64, 1024)), "y = Sin(x)"), tmp_path)
    source = compile_module(tmp_path, [program], {}, llvm_target(), AVX2).mod.imports[0]
    assert "TVMBackendParallelLaunch" in source.inspect_source("ll")
    assert "<8 x float>" in source.inspect_source("ll")


def test_it_compiles_for_arm(tmp_path):
    target = llvm_target("neoverse-n1", "aarch64-linux-gnu")
    program = lowered(mixed_model(), tmp_path)
    executable = compile_module(tmp_path, [program], {}, target, processor_of(target, 4))
    assert "fmla" in executable.mod.imports[0].inspect_source("asm")


def test_an_index_outside_a_table_is_refused(tmp_path):
    model = model_of("int64[1, 2] ids", "y = Gather(table, ids)", table=(5, 20))
    assemble(tmp_path, [lowered(model, tmp_path)], {}, llvm_target(), AVX2)
    with pytest.raises(RefusedError, match="table of 5 rows"):
        TvmSession(tmp_path, threads=1).run({"ids": np.array([[0, 5]])})


def test_shapes_that_depend_on_data_are_unsupported(tmp_path):
    model = model_of(declare(x=(4,)), "n = NonZero(x)", "y = Cast<to=1>(n)")
    with pytest.raises(UnsupportedError, match="depend on the data"):
        lowered(model, tmp_path)
