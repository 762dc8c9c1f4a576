"""Asks a backend for its steps, or says why it cannot run a job."""

import shlex

from infersweep.backend import Backend, Request, installed_backends
from infersweep.base.digests import library_version
from infersweep.base.gpu import this_gpu
from infersweep.errors import UnsupportedError
from infersweep.manifest import Manifest
from infersweep.model.source import Source
from infersweep.steps import Step

_WITH_CUDA = {"onnxruntime-gpu": "[cuda,cudnn]"}


def plan_build(request: Request) -> Step:
    """Raises UnsupportedError unless every setting is honoured and every library installed."""
    backend, manifest = request.backend, request.manifest
    if reason := refusal(backend, manifest, request.source):
        raise UnsupportedError(reason)
    last = backend.plan(request)
    if manifest.device == "cuda" and not this_gpu():
        raise UnsupportedError("CUDA finds no GPU on this machine. Use device=cpu.")
    if reason := missing_library(backend, manifest):
        raise UnsupportedError(reason)
    for step in last.chain():
        if step.search and manifest.backend.python:
            raise UnsupportedError("A search times in our interpreter. Leave out backend.python.")
        if missing := [library for library in step.libraries if not library_version(library)]:
            raise UnsupportedError(f"{missing[0]} is not installed. {install_advice(step)}")
    return last


def refusal(backend: Backend, manifest: Manifest, source: Source) -> str:
    """Why it cannot honour these settings on any machine, if it cannot."""
    name = manifest.backend.name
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
    is_guest = backend.environment or manifest.backend.python
    if is_guest and manifest.measure.scope == "pipeline":
        return f"{name} runs in another interpreter than the pipeline. Use measure.scope=model."
    if manifest.profile and (is_guest or not backend.profiler or manifest.device != "cpu"):
        return f"{name} cannot time its operators here. Leave out profile=true."
    return ""


def missing_library(backend: Backend, manifest: Manifest) -> str:
    """Which one it lacks where its sessions run, and how to get that."""
    if not (missing := [name for name, found in backend.versions(manifest).items() if not found]):
        return ""
    if interpreter := backend.interpreter(manifest):
        problem = f"{interpreter.path} lacks {', '.join(missing)}"
        problem = problem if interpreter.version else f"There is no Python at {interpreter.path}"
        fix = f"Run `make {backend.environment}-env`, or name" if backend.environment else "Name"
        return f"{problem}. {fix} another with backend.python."
    advice = install_advice(backend)
    if missing[0] not in backend.libraries:  # the device's own build
        wanted = shlex.quote(missing[0] + _WITH_CUDA.get(missing[0], ""))
        advice = f"Run: pip uninstall {' '.join(backend.runtime_on('cpu'))}; pip install {wanted}"
    return f"{missing[0]} is not installed. {advice}"


def install_advice(user: Backend | Step) -> str:
    what = f"'infersweep[{user.extra}]'" if user.extra else " ".join(user.libraries)
    return f"Install it with: pip install {what}"
