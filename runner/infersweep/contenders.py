"""The variants that are worth trying on each installed backend."""

from collections.abc import Iterator

from infersweep.backend import PLAIN, Backend, installed_backends
from infersweep.digests import library_version
from infersweep.machine import this_cpu
from infersweep.manifest import Manifest, Quantization
from infersweep.serving.tensors import Shapes
from infersweep.tasks.base import Task

_SHORTEST_GEAR = 16


def contenders(manifest: Manifest, task: Task) -> Iterator[Manifest]:
    for name, backend in installed_backends().items():
        if backend.libraries and all(map(library_version, backend.libraries)):
            yield from _variants(manifest.plain(name).replace(contenders=False), backend, task)


def _variants(plain: Manifest, backend: Backend, task: Task) -> Iterator[Manifest]:
    offered = {**PLAIN, **backend.supports}
    if task.source.kind not in offered["source"]:
        return
    yield plain
    if not plain.dataset.path:  # nothing lossy could be recommended
        return
    recipes = ["auto", "static_int8"] if plain.calibration.path else []
    for name in [name for name in (*recipes, "dynamic_int8") if name in offered["quantization"]][
        :1
    ]:
        yield plain.replace(quantization=Quantization.model_validate({"name": name}))
    if "bf16" in offered["precision"] and this_cpu().computes_in("bf16"):
        yield plain.replace(precision="bf16")


def shorter_lengths(shapes: Shapes) -> list[tuple[int, int]]:
    """Gears that spare a fixed artifact most of its padding. The last is the job's own."""
    batch, length = next(iter(shapes.values()))
    lengths = [_SHORTEST_GEAR * factor for factor in (1, 2, 3, 4, 8, 16, 32)]
    return [(batch, size) for size in (*(n for n in lengths if n < length), length)]
