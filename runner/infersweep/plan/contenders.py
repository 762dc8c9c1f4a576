"""The variants that are worth trying on each installed backend."""

from collections.abc import Iterator

from infersweep.backend import Backend, backend_for, installed_backends, is_lossy
from infersweep.backend.recipes import AUTO
from infersweep.base.hardware import Cpu
from infersweep.bench.scopes import scope_of
from infersweep.errors import InputError
from infersweep.manifest import BackendChoice, Manifest
from infersweep.plan.refusals import refusal
from infersweep.tasks.base import Task


def contenders(manifest: Manifest, task: Task, cpu: Cpu | None) -> list[Manifest]:
    given = manifest.backend
    is_default = given.name == manifest.reference["onnx"] and not (given.options or given.python)
    if is_lossy(manifest) or manifest.optimization != "none" or not is_default:
        raise InputError(
            "contenders=true chooses the backend, optimization, quantization and precision itself. "
            "Leave those out, or sweep them with contenders=false."
        )
    found: list[Manifest] = []
    for name in installed_backends():
        own = manifest.replace(backend=BackendChoice(name=name), contenders=False)
        backend = backend_for(own)
        target = backend.target(own)
        if backend.libraries and not (
            refusal(own, task.source, target) or target.missing((), None)
        ):
            found += _variants(own, backend, cpu)
    return found or [manifest.replace(contenders=False)]  # that job's row says what is missing


def _variants(plain: Manifest, backend: Backend, cpu: Cpu | None) -> Iterator[Manifest]:
    yield plain
    if not (scope_of(plain).serves and plain.dataset.path):  # nothing lossy could be recommended
        return
    if plain.device != "cpu":
        if "fp16" in backend.offers("precision"):
            yield plain.replace(precision="fp16")
        return
    recipes = map(backend.recipe, backend.offers("quantization"))
    usable = (one for one in recipes if one.rank and (plain.calibration.path or not one.calibrated))
    if best := max(usable, key=lambda recipe: recipe.rank, default=None):
        budget = plain.quantization.budget if best.name == AUTO.name else None
        yield plain.replace(quantization=plain.quantization.replace(name=best.name, budget=budget))
    if "bf16" in backend.offers("precision") and (not cpu or cpu.computes_in("bf16")):
        yield plain.replace(precision="bf16")
