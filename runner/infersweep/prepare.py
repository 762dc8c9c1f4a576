"""Takes a job to where it can be timed: built, checked against the source, and scored."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import yaml

from infersweep import verify
from infersweep.attempt import Attempt, variant_of
from infersweep.cache import is_built, link_files
from infersweep.errors import InfersweepError, JobError, MismatchError
from infersweep.executor import Executor, probe_step, session_arguments, session_step
from infersweep.files import write_whole
from infersweep.manifest import PLACES
from infersweep.plan import Job
from infersweep.progress import Progress
from infersweep.refusals import plan_build
from infersweep.scores import read_scores
from infersweep.serving.tensors import format_shapes
from infersweep.shipping import describe_pipeline
from infersweep.workers import Call, Imported, Workers

LOG = "job.log"


def begin(job: Job, workers: Workers, progress: Progress) -> Attempt:
    """The last checks of the input, so their log is not yet in the output folder."""
    with NamedTemporaryFile() as log:
        executor = Executor(job, workers, progress, Path(log.name))
        outputs = [verify.run_source(executor, shapes) for shapes in job.request.gears]
    attempt = Attempt(job, Executor(job, workers, progress, job.folder / LOG), outputs)
    try:
        attempt.step = plan_build(job.request)
    except JobError as error:
        attempt.error = error
    return attempt


def preload(jobs: Sequence[Job], workers: Workers) -> None:
    """Imports what will be needed, while the checks and the first builds leave a core idle."""
    needed: dict[str, list[str]] = defaultdict(list)
    for job in {variant_of(job.manifest): job for job in jobs}.values():
        with suppress(JobError):
            last = plan_build(job.request)
            for step in last.chain() if not is_built(last, job.manifest.cache_dir) else ():
                if not is_built(step, job.manifest.cache_dir):
                    needed[step.worker].append(step.function)
            loader = session_arguments(job.request)["loader"]
            needed[job.backend.worker] += ["infersweep.sessions", loader.name]
    for worker, names in needed.items():
        workers.preload(worker, *names)


def start_early(job: Job, workers: Workers, progress: Progress) -> None:
    """Builds its first step, such as the export, into the cache while the input is being checked.

    Should that fail, the job tries again, with its own log.
    """
    with NamedTemporaryFile() as log, suppress(InfersweepError, OSError):
        first = next(plan_build(job.request).chain())
        if first.arguments.keys() == {"source"}:
            Executor(job, workers, progress, Path(log.name)).build(first, "building")


def write_manifest(job: Job) -> None:
    (job.folder / "benchmark").mkdir(parents=True, exist_ok=True)
    _save(job.manifest.model_dump(mode="json", exclude=PLACES), job.folder / "manifest.yaml")
    (job.folder / LOG).touch()


def make_folder(job: Job) -> None:
    write_manifest(job)
    for name, text in job.backend.settings_files(job.request).items():
        job.request.folder.mkdir(exist_ok=True)
        write_whole(job.request.folder / name, text)


def _save(manifest: dict[str, object], path: Path) -> None:
    path.write_bytes(
        yaml.safe_dump(manifest, sort_keys=False, allow_unicode=True, encoding="utf-8")
    )


def build(attempt: Attempt) -> None:
    assert attempt.step
    artifact = attempt.executor.build(attempt.step, "building")
    link_files(artifact.folder, attempt.job.request.folder)
    if not attempt.job.task.trains:
        describe_pipeline(attempt.job, artifact.facts)
    if chosen := artifact.facts.chosen:
        manifest = attempt.job.manifest.model_dump(mode="json", exclude=PLACES)
        _save(manifest | chosen, attempt.job.folder / "winner.yaml")
    attempt.facts = artifact.facts
    attempt.metrics |= artifact.facts.metrics
    attempt.metrics |= {"model_size_mb": artifact.size_bytes / 1e6, "build_s": artifact.seconds}


def check(attempt: Attempt) -> None:
    """At every gear, and not only the timed ones: whoever loads the artifact gets them all."""
    assert attempt.step
    job, pairs = attempt.job, list[verify.Pair]()
    gears = zip(job.request.gears, attempt.source_outputs, strict=True)
    for shapes, expected in sorted(gears, key=lambda gear: gear[0] not in job.timed_shapes):
        probed = attempt.executor.build(probe_step(job.request, attempt.step, shapes), "checking")
        try:
            own = verify.paired_outputs(expected, probed.folder)
            if shapes in job.timed_shapes:
                pairs += own
                attempt.metrics |= probed.facts.metrics | verify.distances(pairs)
                attempt.facts = attempt.facts.then(probed.facts)
            verify.check(own, job.manifest.lossy, job.task.tolerance)
        except MismatchError as error:
            gear = f"At its gear {format_shapes(shapes)}: " * (len(job.request.gears) > 1)
            raise MismatchError(f"{gear}{error}") from None


def score(attempt: Attempt) -> None:
    job, shapes = attempt.job, attempt.job.request.shapes
    if job.examples and attempt.step:
        setup = job.task.setup(shapes, job.timed_shapes if job.fixed_gears else (), batch=1)
        more = {"pipeline": job.task.imported_pipeline, "setup": setup, "examples": job.examples}
        scoring = session_step("score", job.request, attempt.step, **more)
        scored = attempt.executor.build(scoring, "scoring")
        shutil.copy(scored.folder / "predictions.jsonl", job.folder / "benchmark")
        attempt.scores = read_scores(job, scored, setup)


def profile(attempt: Attempt) -> None:
    job = attempt.job
    if job.manifest.profile and job.backend.profiler and not attempt.kept:
        arguments = {
            "out": job.folder / "profiling",
            "artifact": job.request.folder,
            "profiler": Imported(job.backend.profiler),
            "cores": job.request.cores,
            "task": job.task,
            "shapes": job.request.shapes,
        }
        attempt.executor.progress.show(job.name, "profiling")
        call = Call(job.backend.worker, "infersweep.sessions:profile", arguments, alone=True)
        attempt.executor.call(call)
