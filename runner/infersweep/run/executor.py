"""Does a job's work in workers, within its time limit, with its log and the progress line."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from infersweep import cache
from infersweep.backend import Request
from infersweep.base.gpu import gpu_for
from infersweep.base.progress import Progress
from infersweep.errors import UnsupportedError
from infersweep.model.source import Source
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import install_advice
from infersweep.serving.tensors import Shapes
from infersweep.steps import Artifact, Step
from infersweep.tasks.base import Examples
from infersweep.workers.pool import Call, Imported, Reply, Workers


class Executor:
    def __init__(self, job: Job, workers: Workers, progress: Progress, log: Path) -> None:
        self.job = job
        self.workers = workers
        self.progress = progress
        self.log = log
        self.seconds_left = job.manifest.timeout

    def build(self, step: Step, activity: str) -> Artifact:
        self.progress.show(self.job.name, activity)
        on_wait = partial(self.progress.waiting, self.job.name, "is building the same")
        return cache.build(step, self.job.manifest.cache_dir, self.call, on_wait)

    def call(self, call: Call, sharing: Sequence["Executor"] = ()) -> Reply:
        """`sharing` are the executors of the jobs that the call serves, if it serves several."""
        payers = sharing or [self]
        timeout = None if call.endless else max(sum(payer.seconds_left for payer in payers), 0)
        report = partial(self.progress.show, self.job.name)
        on_wait = partial(self.progress.waiting, self.job.name, "is ahead of it on this machine")
        try:
            reply = self.workers.call(call, self.log, timeout, report, on_wait)
        except ImportError as error:
            raise UnsupportedError(f"{error}. {install_advice(self.job.backend)}") from None
        if any(isinstance(argument, Source) for argument in call.arguments.values()):
            self.job.request.source.require_unchanged()
        for payer in () if call.endless else payers:
            payer.seconds_left -= reply.seconds / len(payers)
        return reply


def session_arguments(request: Request) -> dict[str, Any]:
    backend, manifest = request.backend, request.manifest
    session = backend.session_for(manifest.measure.scope)
    keywords: dict[str, Any] = {} if manifest.device == "cpu" else {"device": manifest.device}
    if interpreter := backend.interpreter(manifest):
        keywords |= {"python": interpreter, "session": session}
        session = "infersweep.serving.remote:GuestSession"
    loader = Imported(session, keywords=keywords)
    return {"loader": loader, "cores": request.cores, "task": request.task}


def session_step(function: str, request: Request, built: Step, **more: Any) -> Step:
    """A step that runs the artifact, and so depends on the hardware and the session's code."""
    backend, hardware = request.backend, {"cpu": request.cpu, "gpu": gpu_for(request.manifest)}
    return Step(
        f"infersweep.bench.sessions:{function}",
        {"artifact": built, **hardware, **session_arguments(request), **more},
        backend.worker,
        (*backend.versions(request.manifest), "numpy", *request.task.libraries),
        code=(backend.session,),
        measures=True,
    )


def probe_step(request: Request, built: Step, shapes: Shapes, brief: bool = False) -> Step:
    """A device's memory is read as a whole, so there it runs alone."""
    more = {"shapes": shapes, "fixed": request.backend.fixes_shapes, "brief": brief}
    step = session_step("probe", request, built, **more)
    return replace(step, alone=request.manifest.device != "cpu")


def scoring_step(
    request: Request, built: Step, examples: Examples, gears: Sequence[Shapes]
) -> Step:
    """`gears` are the shapes to pad examples to, if the artifact has no dynamic axes."""
    task = request.task
    more = {"pipeline": task.imported_pipeline, "setup": task.setup(request.shapes, gears, batch=1)}
    return session_step("score", request, built, examples=examples, **more)
