"""Works out a shape for each of a model's inputs, from `input_shape` and `dynamic_dims`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from infersweep.errors import InputError, suggest
from infersweep.manifest import OPEN, UNNAMED
from infersweep.serving.tensors import Shape, Shapes, TensorSpec, format_shape, format_shapes

MAX_ELEMENTS = 2**30

InputSpecs = Mapping[str, TensorSpec]


def outline(inputs: InputSpecs, requested: Shapes, usual: Shape = ()) -> Shapes:
    """A shape for every input, with OPEN for the sizes that stay unknown.

    A size comes from the request, else from a requested axis of the same name, else from `usual`.
    """
    for name in requested.keys() - inputs.keys() - {UNNAMED}:
        raise InputError(f"input_shape: the model has no input {name}. {suggest(name, inputs)}")
    given = {name: shape for name, shape in requested.items() if name in inputs}
    if (unnamed := requested.get(UNNAMED)) is not None:
        takers = [name for name, spec in inputs.items() if _may_take(spec, unnamed)]
        given = dict.fromkeys(takers or list(inputs)[:1], unnamed)
    sizes: dict[int | str, int] = {}
    for name, shape in given.items():
        if not _may_take(inputs[name], shape):
            problem = f"The model's input {name} cannot be {format_shape(shape)}."
            raise InputError(f"{problem} {advice(inputs, usual)}")
        sizes |= {dim: size for dim, size in zip(inputs[name].dims or (), shape) if dim != "?"}  # noqa: B905

    def derived(spec: TensorSpec) -> Shape:
        dims = ("?",) * (len(usual) or 1) if spec.dims is None else spec.dims
        defaults = usual if len(usual) == len(dims) else (OPEN,) * len(dims)
        pairs = zip(dims, defaults, strict=True)
        return tuple(dim if isinstance(dim, int) else sizes.get(dim, size) for dim, size in pairs)

    return {name: given[name] if name in given else derived(spec) for name, spec in inputs.items()}


def _may_take(spec: TensorSpec, shape: Shape) -> bool:
    if spec.dims is not None and any(spec.fixed(a) for a, n in enumerate(shape) if n == OPEN):
        return False
    return spec.takes(shape)


def gears(
    inputs: InputSpecs, requested: Shapes, usual: Shape, dynamic_dims: Sequence[Shape] | None
) -> list[Shapes]:
    """The input shapes of each gear; one gear without dynamic_dims. Every size must be known."""
    shapes = outline(inputs, requested, usual)
    if not dynamic_dims:
        return [_checked(shapes, inputs, usual)]
    if not any(OPEN in shape for shape in requested.values()):
        shapes = _opened(shapes, inputs, count=len(dynamic_dims[0]))
    counts = [shape.count(OPEN) for shape in shapes.values()]
    if len(dynamic_dims[0]) not in (max(counts), sum(counts)):
        raise InputError(
            f"Each gear of dynamic_dims has {len(dynamic_dims[0])} size(s), which does not fit "
            f"input_shape={format_shapes(shapes)}, where -1 marks the axes that they are for. "
            f"{advice(inputs, usual)}"
        )
    result = []
    for gear in dynamic_dims:
        shared, filled = iter(gear), {}
        for name, shape in shapes.items():
            sizes = iter(gear) if len(gear) == max(counts) else shared
            filled[name] = tuple(next(sizes) if size == OPEN else size for size in shape)
        result.append(_checked(filled, inputs, usual))
    return result


def unmarked_dims(inputs: InputSpecs, wanted: list[Shapes]) -> tuple[Shape, ...]:
    """The `dynamic_dims` that reproduce these gears from an input_shape with no axis marked -1.

    A job's manifest has that job's gear as its input_shape, and must still list all the gears that
    the artifact was built for.
    """

    def free(gear: Shapes, name: str) -> Shape:
        return tuple(size for axis, size in enumerate(gear[name]) if not inputs[name].fixed(axis))

    widest = max(inputs, key=lambda name: len(free(wanted[0], name)))
    sizes = [free(gear, widest) for gear in wanted]
    lasts = ([row[-count:] for row in sizes] for count in range(2, len(sizes[0]) + 1))
    for dims in ([row[:1] for row in sizes], *lasts):
        with suppress(InputError):
            if gears(inputs, wanted[0], (), dims) == wanted:
                return tuple(dims)
    return tuple(sum((free(gear, name) for name in inputs), ()) for gear in wanted)


def _opened(shapes: Shapes, inputs: InputSpecs, count: int) -> Shapes:
    """Marks as OPEN the axes that a gear of `count` sizes sets.

    One size sets the batch, or else the only dynamic axis. Several set the last dynamic axes.
    """
    batched = any(shape and not inputs[name].fixed(0) for name, shape in shapes.items())
    opened = {}
    for name, shape in shapes.items():
        axes = [axis for axis in range(len(shape)) if not inputs[name].fixed(axis)]
        if count == 1:
            axes = [axis for axis in axes if axis == 0 or (not batched and len(axes) == 1)]
        opened[name] = tuple(OPEN if a in axes[-count:] else n for a, n in enumerate(shape))
    if not any(OPEN in shape for shape in opened.values()):
        raise InputError(
            "dynamic_dims needs a dynamic axis, and this model's batch is fixed. Export it with a "
            "dynamic batch, or mark another dynamic axis with -1 in input_shape."
        )
    return opened


def _checked(shapes: Shapes, inputs: InputSpecs, usual: Shape) -> Shapes:
    for name, shape in shapes.items():
        if OPEN in shape:
            raise InputError(f"The model's input {name} has dynamic axes. {advice(inputs, usual)}")
        if math.prod(shape) > MAX_ELEMENTS:
            raise InputError(
                f"input_shape: {format_shape(shape)} has over {MAX_ELEMENTS:,} elements, the limit."
            )
    return shapes


def example_shapes(inputs: InputSpecs, usual: Shape = ()) -> Shapes:
    """Guesses shapes that are likely to run. Axes with the same name get the same size."""
    shapes, named = outline(inputs, {}, usual), dict[int | str, int]()
    is_batched = any(shape[:1] == (OPEN,) for shape in shapes.values())
    for spec in inputs.values():
        named |= dict.fromkeys((spec.dims or ())[:1], 1)

    def guess(name: str, shape: Shape) -> Iterator[int]:
        channels_last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
        image = (1, 224, 224, 3) if channels_last else (1, 3, 224, 224)
        guesses = image if len(shape) == 4 else (1, *[128] * len(shape))
        for axis, (size, dim) in enumerate(zip(shape, inputs[name].dims or shape, strict=True)):
            if size != OPEN:
                yield size
            elif dim in ("?", OPEN):  # a recurrent state has its batch second
                yield 1 if is_batched and shape[0] != OPEN else guesses[axis]
            else:
                yield named.setdefault(dim, 1 if "batch" in str(dim).lower() else guesses[axis])

    return {name: tuple(guess(name, shape)) for name, shape in shapes.items()}


def advice(inputs: InputSpecs, usual: Shape) -> str:
    declared = "; ".join(f"{name} {spec.describe()}" for name, spec in inputs.items())
    override = as_override(example_shapes(inputs, usual))
    return f"It takes {declared}. Give a size for each axis, as in {override}"


def as_override(shapes: Shapes) -> str:
    """The input_shape override for these shapes, quoted for Hydra and the shell."""
    text = format_shapes(shapes)
    return f"\"input_shape='{text}'\"" if ";" in text else f"input_shape={text}"
