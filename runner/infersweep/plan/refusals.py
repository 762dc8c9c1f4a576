"""Asks a backend for a job's steps, or says why it cannot run the job."""

from infersweep.backend import Request, backend_for, installed_backends, recipe_of
from infersweep.backend.targets import Target
from infersweep.base.digests import library_version
from infersweep.bench.scopes import scope_of
from infersweep.errors import UnsupportedError
from infersweep.manifest import Manifest
from infersweep.model.source import Source
from infersweep.steps import Step, install_advice


def plan_build(request: Request) -> Step:
    """Raises UnsupportedError unless every setting is honoured and every library is installed."""
    backend, manifest, target = request.backend, request.manifest, request.target
    if reason := refusal(manifest, request.source, target):
        raise UnsupportedError(reason)
    last = backend.plan(request)
    if manifest.device == "cuda" and not target.gpu:
        raise UnsupportedError("CUDA finds no GPU on this machine. Use device=cpu.")
    if reason := target.missing(backend.libraries, backend.extra):
        raise UnsupportedError(reason)
    for step in last.chain():
        if reason := target.refusal(pipeline=False, profile=False, search=step.search):
            raise UnsupportedError(f"{manifest.backend.name} {reason}")
        if missing := [library for library in step.libraries if not library_version(library)]:
            advice = install_advice(step.libraries, step.extra)
            raise UnsupportedError(f"{missing[0]} is not installed. {advice}")
    return last


def refusal(manifest: Manifest, source: Source, target: Target) -> str:
    """Why its backend cannot honour these settings on any machine. Empty if it can."""
    backend, name, recipe = backend_for(manifest), manifest.backend.name, recipe_of(manifest)
    wanted = {
        "source": source.kind,
        "measure.scope": manifest.measure.scope,
        "device": manifest.device,
        "optimization": manifest.optimization,
        "quantization": manifest.quantization.name,
        "precision": manifest.precision,
    }
    for key, value in wanted.items():
        if value not in backend.offers(key):
            others = [n for n, other in installed_backends().items() if value in other.offers(key)]
            advice = f" Try backend={','.join(others)}." if others and key != "source" else ""
            return f"{name} has no {key}={value}, only {', '.join(backend.offers(key))}.{advice}"
    for option in manifest.backend.options.keys() - backend.options.model_fields.keys():
        return f"{name} has no option backend.{option}."
    given = manifest.quantization.model_dump(exclude={"name"}, exclude_none=True)
    if recipe.fields is not None and (others := [key for key in given if key not in recipe.fields]):
        return f"{name}'s {recipe.name} takes only {', '.join(recipe.fields)}, not {others[0]}."
    pipeline = scope_of(manifest).times_examples
    if reason := target.refusal(pipeline=pipeline, profile=manifest.profile, search=False):
        return f"{name} {reason}"
    if manifest.profile and (not backend.profiler or manifest.device != "cpu"):
        return f"{name} cannot time its operators here. Leave out profile=true."
    return ""
