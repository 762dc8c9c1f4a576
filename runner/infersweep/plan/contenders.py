"""The variants that are worth trying on each installed backend."""

from collections.abc import Iterator

from infersweep.backend import Backend, installed_backends
from infersweep.base.hardware import Cpu
from infersweep.errors import InputError
from infersweep.manifest import BackendChoice, Manifest
from infersweep.plan.refusals import missing_library, refusal
from infersweep.serving.tensors import Shape, Shapes
from infersweep.tasks.base import Task

_LENGTHS = (16, 32, 48, 64, 128, 256, 512)


def contenders(manifest: Manifest, task: Task, cpu: Cpu | None) -> list[Manifest]:
    given = manifest.backend
    is_default = given.name == manifest.reference["onnx"] and not (given.options or given.python)
    if manifest.lossy or manifest.optimization != "none" or not is_default:
        raise InputError(
            "contenders=true chooses the backend, optimization, quantization and precision itself. "
            "Leave those out, or sweep them with contenders=false."
        )
    found: list[Manifest] = []
    for name, backend in installed_backends().items():
        own = manifest.replace(backend=BackendChoice(name=name), contenders=False)
        if backend.libraries and not (
            refusal(backend, own, task.source) or missing_library(backend, own)
        ):
            found += _variants(own, backend, task, cpu)
    return found or [manifest.replace(contenders=False)]  # whose row says what is missing


def _variants(plain: Manifest, backend: Backend, task: Task, cpu: Cpu | None) -> Iterator[Manifest]:
    yield plain
    if task.trains or not plain.dataset.path:  # nothing lossy could be recommended
        return
    if plain.device != "cpu":
        if "fp16" in backend.offers("precision"):
            yield plain.replace(precision="fp16")
        return
    recipes = (
        ["auto", "static_int8", "dynamic_int8"] if plain.calibration.path else ["dynamic_int8"]
    )
    if name := next((name for name in recipes if name in backend.offers("quantization")), None):
        budget = plain.quantization.budget if name == "auto" else None
        yield plain.replace(quantization=plain.quantization.replace(name=name, budget=budget))
    if "bf16" in backend.offers("precision") and (not cpu or cpu.computes_in("bf16")):
        yield plain.replace(precision="bf16")


def shorter_lengths(task: Task, shapes: Shapes) -> tuple[Shape, ...] | None:
    """Gears that spare a fixed artifact most of its padding. The last is the job's own."""
    (batch, length), spec = next(iter(shapes.values())), next(iter(task.inputs.values()))
    lengths = [*(size for size in _LENGTHS if size < length), length]
    return None if spec.fixed(1) else tuple((n,) if spec.fixed(0) else (batch, n) for n in lengths)
