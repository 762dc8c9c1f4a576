"""Puts a finished job to use: `load` opens it, and `export` makes it run without infersweep."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from infersweep import serving
from infersweep.backend import find_backend
from infersweep.base.digests import hash_file
from infersweep.errors import InputError, listing
from infersweep.results.records import PIPELINE, Result, read_result, read_sweep, result_file
from infersweep.serving.loading import EXPORTED_CLASS, EXPORTED_MODULE
from infersweep.serving.predictor import DESCRIPTION, OTHER_PYTHON, Predictor

_RUN = '''\
"""Runs the model in this folder. Install what it needs: pip install -r requirements.txt

python run.py INPUT [--context TEXT] [--role query|document] [--output FILE.npz]
From Python: `predict = run.load()`, then `predict(INPUT)`.
"""

import sys
from functools import partial
from pathlib import Path

from serving.predictor import command, load_export

load = partial(load_export, Path(__file__).absolute().parent)

if __name__ == "__main__":
    sys.exit(command(load, "run.py", sys.argv[1:]))
'''


def load(folder: Path, hide_torch: bool = False) -> Predictor:
    """Opens a job, a sweep's winner, or an export."""
    is_export = (folder / DESCRIPTION).exists()
    job, result = (folder, read_result(folder)) if is_export else _usable_job(folder)
    if not result:
        raise InputError(f"{folder} has no result.json. Run it with its run.py.")
    backend = find_backend(result.variant.backend)
    parts = (job, job) if is_export else (job / "convert", job / PIPELINE)
    try:
        return Predictor(backend.session, *parts, hide_torch)
    except ImportError as error:
        raise InputError(f"{error}. {backend.install_advice}") from None


def export(folder: Path, destination: Path) -> Result:
    job, result = _usable_job(folder)
    if destination.exists() and (destination.is_file() or any(destination.iterdir())):
        raise InputError(f"{destination} is in the way. Name a new or an empty folder.")
    module, _, session = find_backend(result.variant.backend).session.partition(":")
    versions = result.environment["libraries"]
    libraries = dict.fromkeys(json.loads((job / PIPELINE / DESCRIPTION).read_bytes())["libraries"])

    with _filling(destination) as draft:
        _copy_what_was_scored(job, result, draft)
        shutil.copy(result_file(job), draft / "result.json")
        shutil.copy(job / "manifest.yaml", draft)
        (code := draft / "serving").mkdir()
        for file in Path(serving.__file__).parent.glob("*.py"):
            shutil.copyfile(file, code / file.name)
        shutil.copyfile(getattr(find_spec(module), "origin", ""), code / EXPORTED_MODULE)
        (code / EXPORTED_CLASS).write_text(session, encoding="utf-8")
        (draft / "run.py").write_text(_RUN)
        (draft / "requirements.txt").write_text(_pins({name: versions[name] for name in libraries}))
        if other := result.environment.get("interpreter"):
            about = f"# For Python {other['python']}. Set {OTHER_PYTHON} to that interpreter.\n"
            (draft / "requirements-model.txt").write_text(about + _pins(other["libraries"]))
    return result


@contextmanager
def _filling(destination: Path) -> Iterator[Path]:
    """Gives a draft folder, whose files move to `destination` on success and vanish otherwise."""
    is_new = not destination.exists()
    try:
        destination.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".draft-", dir=destination)
    except OSError as error:
        raise InputError(f"Cannot write to {destination}: {error.strerror}.") from None
    try:
        with scratch as draft:
            yield Path(draft)
            for path in Path(draft).iterdir():
                path.rename(destination / path.name)
    finally:
        if is_new and not any(destination.iterdir()):
            destination.rmdir()


def _copy_what_was_scored(job: Path, result: Result, draft: Path) -> None:
    again = "Run the sweep again with the same output_dir"
    for part in () if result.files else (PIPELINE, "convert"):  # format 1 kept no hashes
        shutil.copytree(job / part, draft, dirs_exist_ok=True)
    for name in sorted(result.files, reverse=True):  # the artifact's own files come last
        if not (job / name).is_file():
            raise InputError(f"{job / name} is missing. {again}.")
        (copy := draft / name.partition("/")[2]).parent.mkdir(parents=True, exist_ok=True)
        if hash_file(shutil.copyfile(job / name, copy)) != result.files[name]:
            raise InputError(
                f"{job / name} was changed after it was scored. Move it away. {again}, or sweep "
                "the changed file as a model.source."
            )


def _pins(versions: dict[str, str]) -> str:
    """A local version, as in 2.13.0+cpu, is not on PyPI."""
    return "".join(f"{name}=={version.partition('+')[0]}\n" for name, version in versions.items())


def _usable_job(folder: Path) -> tuple[Path, Result]:
    """A job's folder, or the job that a sweep recommends."""
    if (folder / "sweep.json").exists():
        results = {name: read_result(folder / name) for name in read_sweep(folder).jobs}
        winners = [name for name, result in results.items() if result and result.recommended]
        usable = [name for name, result in results.items() if result and result.status == "ok"]
        if not usable:
            raise InputError(f"No job in {folder} is ok. Its results.csv says why.")
        if len(winners) != 1:
            raise InputError(
                f"{folder} recommends {len(winners)} jobs. Name the folder of one: "
                f"{listing(folder / name for name in winners or usable)}."
            )
        folder /= winners[0]
    if not (result := read_result(folder)):
        raise InputError(f"{folder} is no finished job or sweep: it has no result.json.")
    if result.status != "ok":
        raise InputError(f"{result.job} is not usable ({result.status}): {result.reason}")
    if not result.serves:
        raise InputError(f"{result.job} timed training steps, and has no model that answers.")
    if not ((folder / PIPELINE / DESCRIPTION).exists() and (folder / "convert").exists()):
        raise InputError(
            f"{folder} lacks convert/ or {PIPELINE}/. Name a job's folder and not an export, or "
            "run its sweep again with the same output_dir."
        )
    return folder, result
