"""The variants that are worth trying on each installed backend."""

from collections.abc import Iterator

from infersweep.backend import PLAIN, Backend, installed_backends
from infersweep.digests import library_version
from infersweep.errors import InputError
from infersweep.machine import this_cpu
from infersweep.manifest import BackendChoice, Manifest
from infersweep.serving.tensors import Shape, Shapes
from infersweep.tasks.base import Task

_LENGTHS = (16, 32, 48, 64, 128, 256, 512)


def contenders(manifest: Manifest, task: Task) -> Iterator[Manifest]:
    is_default = (
        manifest.backend.name == manifest.reference["onnx"] and not manifest.backend.options
    )
    if manifest.lossy or manifest.optimization != "none" or not is_default:
        raise InputError(
            "contenders=true chooses the backend, optimization, quantization and precision itself. "
            "Leave those out, or sweep them with contenders=false."
        )
    for name, backend in installed_backends().items():
        if backend.libraries and all(map(library_version, backend.libraries)):
            own = manifest.replace(backend=BackendChoice(name=name), contenders=False)
            yield from _variants(own, backend, task)


def _variants(plain: Manifest, backend: Backend, task: Task) -> Iterator[Manifest]:
    offered = {**PLAIN, **backend.supports}
    if task.source.kind not in offered["source"]:
        return
    yield plain
    if not plain.dataset.path:  # nothing lossy could be recommended
        return
    recipes = (
        ["auto", "static_int8", "dynamic_int8"] if plain.calibration.path else ["dynamic_int8"]
    )
    if name := next((name for name in recipes if name in offered["quantization"]), None):
        budget = plain.quantization.budget if name == "auto" else None
        yield plain.replace(quantization=plain.quantization.replace(name=name, budget=budget))
    if "bf16" in offered["precision"] and this_cpu().computes_in("bf16"):
        yield plain.replace(precision="bf16")


def shorter_lengths(task: Task, shapes: Shapes) -> tuple[Shape, ...] | None:
    """Gears that spare a fixed artifact most of its padding. The last is the job's own."""
    (batch, length), spec = next(iter(shapes.values())), next(iter(task.inputs.values()))
    lengths = [*(size for size in _LENGTHS if size < length), length]
    return None if spec.fixed(1) else tuple((n,) if spec.fixed(0) else (batch, n) for n in lengths)
