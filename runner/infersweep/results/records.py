"""A sweep's folder: result.json for each job, and sweep.json, which lists the jobs."""

import json
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from infersweep.base.digests import hash_file
from infersweep.base.files import locked, write_whole
from infersweep.errors import InputError, Status
from infersweep.manifest import Goal, Manifest, R, Record
from infersweep.results.measurements import Measurements
from infersweep.steps import Curves

FORMAT_VERSION = 2
PAGE, TABLE, LAUNCHER_LOGS = "report.html", "results.csv", "launcher"
RESULT, PIPELINE = "result.json", "pipeline"
_MEASURED = "measured.json"
"""A job's result until the sweep's verdict is known. It then becomes result.json."""
CHANGED, SCORING = "changed.json", "scoring.json"


class Cohort(Record):
    """What jobs share when they are comparable."""

    model: str
    input_shape: str
    device: str
    threads: int
    scope: str
    dataset: str
    cpu: str


class Variant(Record):
    backend: str
    optimization: str
    quantization: str
    precision: str
    tuning_trials: int = 0
    exporter: str = ""
    """Empty if nothing was exported to ONNX, and in format 1."""

    @classmethod
    def of(cls, manifest: Manifest, is_exported: bool = True) -> Self:
        names = {"backend": manifest.backend.name, "quantization": manifest.quantization.name}
        others = manifest.model_dump(include={"optimization", "precision"})
        others["exporter"] = manifest.exporter if is_exported else ""
        return cls(**names, **others, tuning_trials=manifest.tuning.trials)


class Scoring(Record):
    metric: str
    weakest: str = ""
    """The metric that the job keeps least of, and that its `retention` is therefore about."""
    examples: int
    chance: float
    """The main metric that guessing would reach."""
    variance: float | None = None
    """The variance of a guess's score on one example. By default it is that of a coin flip."""
    median_length: float | None
    padded: bool = False
    """Whether short examples are padded to a fixed length, at a cost that the timing hides."""
    at_limit: bool = False
    """Whether its length is the longest that the model takes."""


class Result(Record):
    format_version: int = FORMAT_VERSION
    job: str
    baseline: str
    requested: bool
    cohort: Cohort
    variant: Variant
    options: dict[str, str] = {}
    """The fields of its backend, quantization and tuning that were set."""
    lossy: bool
    serves: bool = True
    """Whether its artifact gives answers, and so can be loaded and exported."""
    goal: Goal
    status: Status
    reason: str = ""
    metrics: Measurements = Measurements()
    curves: Curves = {}
    round_medians_ms: tuple[float, ...] = ()
    host: str = ""
    """The machine that timed it, if its sweep ran on several."""
    busy: float = 0
    """The share of a core that other processes took while it was timed."""
    round_handovers_us: tuple[float, ...] = ()
    """For each round, the time to pass 256 kB between its cores; 0 if it changed in the round."""
    scoring: Scoring | None = None
    risk: str = ""
    doubt: str = ""
    """Why its latency cannot support a recommendation. Empty if it can."""
    notes: tuple[str, ...] = ()
    environment: dict[str, Any] = {}
    files: dict[str, str] = {}
    """The SHA-256 of each file that was scored and is shipped. Format 1 has none."""
    meets_goal: bool = False
    recommended: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Upgrades format 1, by deriving `serves` and `scoring.padded` from the scope."""
        if isinstance(stored, dict) and stored.get("format_version") == 1:
            scope, scoring = stored["cohort"]["scope"], stored.get("scoring")
            scoring = scoring and scoring | {"padded": scoring["padded"] and scope == "model"}
            return stored | {"serves": scope != "training_step", "scoring": scoring}
        return stored

    @property
    def timed(self) -> bool:
        """Whether it was timed beside its baseline."""
        return self.metrics.speedup > 0

    @property
    def baseline_ms(self) -> float:
        """The median latency of the baseline that was timed beside it."""
        return self.metrics.latency_p50_ms * (self.metrics.speedup or 1)

    def settings(self) -> dict[str, Any]:
        return {"job": self.job, **self.cohort.model_dump(), **self.variant.model_dump()}


class Sweep(Record):
    format_version: int = FORMAT_VERSION
    id: str
    jobs: dict[str, str]
    """The identity of each job, by name. It is empty for a baseline that a cluster's node added."""


@contextmanager
def claimed(
    folder: Path, jobs: Mapping[str, str], is_part: bool = False, continues: bool = False
) -> Iterator[None]:
    """Locks a folder for a sweep, and refuses it if it holds a different one.

    A search gives its jobs a batch at a time (`is_part`), and each later batch `continues` it.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make output_dir {folder}: {error.strerror}.") from None
    with locked(folder):
        if not (folder / "sweep.json").exists():
            _require_free(folder, [*jobs, TABLE, PAGE, LAUNCHER_LOGS])
            _write(folder / "sweep.json", Sweep(id=uuid.uuid4().hex, jobs=dict(jobs)))
        sweep = read_sweep(folder)
        planned = {name: identity for name, identity in sweep.jobs.items() if identity}
        if planned != jobs:
            agrees = all(planned.get(name, identity) == identity for name, identity in jobs.items())
            if not (agrees and (continues or (is_part and jobs.keys() <= planned.keys()))):
                raise InputError(
                    f"{folder} holds another sweep: its settings, model, data, launcher or CPU "
                    "differ, or the version of infersweep or a library. Use another output_dir, or "
                    "delete that folder."
                )
            _require_free(folder, jobs.keys() - sweep.jobs.keys())
            _write(folder / "sweep.json", sweep.replace(jobs={**sweep.jobs, **jobs}))
        yield


def _require_free(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} is in the way. Use another output_dir.")


def add_job(folder: Path, name: str) -> None:
    sweep = read_sweep(folder)
    _write(folder / "sweep.json", sweep.replace(jobs={**sweep.jobs, name: ""}))


def read_sweep(folder: Path) -> Sweep:
    if not (folder / "sweep.json").exists():
        raise InputError(f"{folder} is no sweep's folder: it has no sweep.json.")
    return _read(folder / "sweep.json", Sweep)


def read_results(sweep_folder: Path) -> list[Result]:
    """Reads the results of the jobs that have finished."""
    results = (read_result(sweep_folder / job) for job in read_sweep(sweep_folder).jobs)
    return [result for result in results if result]


def result_file(job_folder: Path) -> Path:
    return job_folder / (_MEASURED if (job_folder / _MEASURED).exists() else RESULT)


def read_result(job_folder: Path) -> Result | None:
    path = result_file(job_folder)
    return _read(path, Result) if path.exists() else None


def is_timed(job_folder: Path) -> bool:
    return bool((result := read_result(job_folder)) and result.timed)


def can_be_kept(job_folder: Path) -> bool:
    """Whether a job is timed and still has its files. If any is gone, this deletes its result."""
    if not ((result := read_result(job_folder)) and result.timed):
        return False
    present = [name for name in result.files if (job_folder / name).exists()]
    for name in present:
        if hash_file(job_folder / name) != result.files[name]:
            raise InputError(
                f"{job_folder / name} was changed after it was scored. Move it away or delete it, "
                "and the job will run again."
            )
    if len(present) < len(result.files):
        result_file(job_folder).unlink()
    return len(present) == len(result.files)


def save_measured(job_folder: Path, result: Result) -> None:
    """Keeps a job's result safe from an interruption, until the sweep is judged."""
    _write(job_folder / _MEASURED, result)
    (job_folder / RESULT).unlink(missing_ok=True)


def write_result(job_folder: Path, result: Result) -> None:
    """Writes a result with its verdict. Only the stage that finishes a sweep calls this."""
    _write(job_folder / RESULT, result)
    (job_folder / _MEASURED).unlink(missing_ok=True)


def _read(path: Path, kind: type[R]) -> R:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise InputError(f"A newer infersweep wrote {path}. Upgrade to read it.")
        return kind.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def _write(path: Path, record: Record) -> None:
    write_whole(path, record.model_dump_json(indent=2))
