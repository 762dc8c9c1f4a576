"""Scopes: the values of `measure.scope`. To add one, add a file here and a row below."""

from infersweep.bench.scopes.model import Scope
from infersweep.bench.scopes.pipeline import PipelineScope
from infersweep.bench.scopes.training import TrainingScope
from infersweep.errors import InputError, suggest
from infersweep.manifest import Manifest

SCOPES = {scope.name: scope for scope in (Scope(), PipelineScope(), TrainingScope())}


def scope_of(manifest: Manifest) -> Scope:
    if (name := manifest.measure.scope) not in SCOPES:
        raise InputError(f"measure.scope cannot be {name!r}. {suggest(name, SCOPES)}")
    return SCOPES[name]
