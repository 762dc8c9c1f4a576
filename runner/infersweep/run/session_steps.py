"""The cached steps that load an artifact and run it."""

from collections.abc import Sequence
from dataclasses import replace

from infersweep.backend import Request
from infersweep.bench import sessions
from infersweep.bench.scopes import scope_of
from infersweep.serving.tensors import Shapes
from infersweep.steps import Step
from infersweep.tasks.base import Examples
from infersweep.workers.pool import Import


def probe_step(request: Request, built: Step, shapes: Shapes, brief: bool = False) -> Step:
    step = Step.of(
        request.backend.worker,
        sessions.probe,
        artifact=built.folder,
        target=request.target,
        scope=scope_of(request.manifest),
        task=request.task,
        shapes=shapes,
        fixed=request.backend.fixes_shapes,
        brief=brief,
    )
    # A device reports only its total free memory, so nothing else may use it meanwhile.
    return replace(_in_session(step, request), alone=request.manifest.device != "cpu")


def scoring_step(
    request: Request, built: Step, examples: Examples, gears: Sequence[Shapes]
) -> Step:
    """`gears` are the shapes to pad examples to, if the artifact has no dynamic axes."""
    step = Step.of(
        request.backend.worker,
        sessions.score,
        artifact=built.folder,
        target=request.target,
        task=request.task,
        setup=request.task.setup(request.shapes, gears, batch=1),
        examples=examples,
    )
    return _in_session(step, request, request.task.pipeline_import)


def _in_session(step: Step, request: Request, *more: Import) -> Step:
    libraries, imports = ("numpy", *request.task.libraries), [*request.target.imports, *more]
    code = (request.backend.session,)
    return replace(step, libraries=libraries, code=code, imports=imports, measures=True)
