"""Builds steps once and keeps their artifacts."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from infersweep.machine import locked
from infersweep.manifest import Record
from infersweep.steps import Artifact, Facts, Step
from infersweep.workers import Call, Reply


class _Entry(Record):
    facts: Facts
    seconds: float
    sizes: dict[str, int]


def build(step: Step, cache_dir: Path, execute: Callable[[Call], Reply]) -> Artifact:
    home = cache_dir / "steps" / step.digest
    if not (entry := _read(home / "done")):
        inputs = {name: build(parent, cache_dir, execute) for name, parent in step.inputs.items()}
        with locked(home):
            entry = _read(home / "done") or _make(step, inputs, home, execute)
    return Artifact(home / "done" / "files", entry.facts, entry.seconds)


def _read(done: Path) -> _Entry | None:
    """A missing or damaged entry is a miss."""
    try:
        entry = _Entry.model_validate_json((done / "entry.json").read_bytes())
    except (OSError, ValueError):
        return None
    return entry if entry.sizes == _sizes(done / "files") else None


def _make(
    step: Step, inputs: dict[str, Artifact], home: Path, execute: Callable[[Call], Reply]
) -> _Entry:
    for leftover in home.iterdir():
        shutil.rmtree(leftover)
    draft = home / "draft"
    out = draft / "files"
    out.mkdir(parents=True)
    folders = {name: artifact.folder for name, artifact in inputs.items()}
    arguments = {"out": out, **step.arguments, **folders, **step.context}
    try:
        reply = execute(
            Call(step.worker, step.function, arguments, alone=step.search, endless=step.search)
        )
        facts = Facts()
        for artifact in inputs.values():
            facts = facts.then(artifact.facts)
        entry = _Entry(
            facts=facts.then(reply.value or Facts()),
            seconds=reply.seconds + max((a.seconds for a in inputs.values()), default=0),
            sizes=_sizes(out),
        )
        (draft / "entry.json").write_text(entry.model_dump_json(), encoding="utf-8")
        draft.rename(home / "done")
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return entry


def _sizes(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def link_files(source: Path, target: Path) -> None:
    """Hard links cost no space and outlive the cache. Across file systems, it copies."""

    def link(existing: str, new: str) -> None:
        Path(new).unlink(missing_ok=True)
        with suppress(OSError):
            if not new.endswith(".data"):  # onnx refuses weights in a side file that has two links
                return os.link(existing, new)
        shutil.copyfile(existing, new)
        return None

    shutil.copytree(source, target, copy_function=link, dirs_exist_ok=True)
