"""Builds steps once and keeps their artifacts."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from infersweep.base.digests import digest, digest_files, hash_file
from infersweep.base.files import locked
from infersweep.base.turns import OnWait, turn
from infersweep.errors import InputError
from infersweep.manifest import Record
from infersweep.steps import Artifact, Facts, Step
from infersweep.workers.pool import Call, Reply

STEPS, SEARCHES, SOURCES, RUNNING = "steps", "searches", "sources", "running"
_TURNS = "turns"
Execute = Callable[[Call[Facts | None]], Reply[Facts | None]]


class Entry(Record):
    function: str
    facts: Facts
    seconds: float
    files: dict[str, tuple[int, int]]
    """Each file's size and modification time. If one has changed, the entry is not used."""
    hashes: dict[str, str]
    inputs: dict[str, str]
    """The content hash of each input step's artifact, by that step's key."""

    @property
    def content(self) -> str:
        return digest(self.hashes)


@contextmanager
def in_use(cache_dir: Path) -> Iterator[None]:
    """Pruning spares every entry that is used from now until the end of the block."""
    mark = cache_dir / RUNNING / uuid.uuid4().hex
    try:
        mark.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"Cannot use cache_dir {cache_dir}: {error.strerror}.") from None
    with locked(mark):
        try:
            yield
        finally:
            shutil.rmtree(mark, ignore_errors=True)


def build(step: Step, cache_dir: Path, execute: Execute, on_wait: OnWait | None = None) -> Artifact:
    home = cache_dir / STEPS / step.digest
    with locked(home, exclusive=False):  # against pruning
        if not (entry := _valid_entry(home)):
            (home / _TURNS).mkdir(exist_ok=True)
            # A step is always locked before its inputs, so two builds cannot deadlock.
            with turn(home / _TURNS, alone=True, on_wait=on_wait):
                if not (entry := _valid_entry(home)):
                    own = step.inputs.items()
                    inputs = {name: build(one, cache_dir, execute, on_wait) for name, one in own}
                    entry = _make(step, inputs, home, execute)
        os.utime(home)
    return Artifact(home / "done" / "files", entry.facts, entry.seconds, entry.hashes)


def search_folder(cache_dir: Path, *key: object) -> Path:
    """Where a search keeps its journal between runs. Pruning spares it while it is locked."""
    return cache_dir / SEARCHES / digest(key)


def keep(cache_dir: Path, write: Callable[[Path], None]) -> Path:
    """Keeps the files that `write` puts into a folder, under their content, until pruning."""
    with in_use(cache_dir), TemporaryDirectory(dir=cache_dir / RUNNING) as scratch:
        write(draft := Path(scratch))
        home = cache_dir / SOURCES / digest_files(sorted(draft.iterdir()))
        with locked(home):
            for file in draft.iterdir():
                if not (home / file.name).exists():  # another sweep may be reading it
                    file.rename(home / file.name)
            os.utime(home)
    return home


def is_built(step: Step, cache_dir: Path) -> bool:
    return bool(_valid_entry(cache_dir / STEPS / step.digest))


def _valid_entry(home: Path) -> Entry | None:
    """An entry is stale if an input was rebuilt to other content, as a repeated search may be."""
    entry = read_entry(home)
    for key, content in entry.inputs.items() if entry else ():
        if (now := read_entry(home.with_name(key))) and now.content != content:
            return None
    return entry


def read_entry(home: Path) -> Entry | None:
    """A missing or damaged entry is a miss."""
    try:
        entry = Entry.model_validate_json((home / "done" / "entry.json").read_bytes())
        return entry if entry.files == _files(home / "done" / "files") else None
    except (OSError, ValueError):
        return None


def _make(step: Step, inputs: dict[str, Artifact], home: Path, execute: Execute) -> Entry:
    for leftover in (home / "done", *home.glob("draft-*")):
        with suppress(BlockingIOError), locked(leftover, wait=False):  # skips one in use
            shutil.rmtree(leftover, ignore_errors=True)
    draft = home / f"draft-{uuid.uuid4().hex}"  # a killed sweep's worker may still write to its own
    out = draft / "files"
    folders = {name: artifact.folder for name, artifact in inputs.items()}
    arguments = {"out": out, **step.arguments, **folders, **step.context}
    alone = step.alone or step.search
    call: Call[Any] = Call(step.worker, step.function, arguments, step.imports, alone)
    call = replace(call, endless=step.search, measures=step.measures or step.search)
    with locked(draft):
        try:
            out.mkdir()
            reply = execute(call)
            facts, files = Facts(), _files(out)
            for artifact in inputs.values():
                facts = facts.then(artifact.facts)
            entry = Entry(
                function=step.function,
                facts=facts.then(reply.value or Facts()),
                seconds=reply.seconds + max((a.seconds for a in inputs.values()), default=0),
                files=files,
                hashes={name: hash_file(out / name) for name in sorted(files)},
                inputs={step.inputs[name].digest: digest(a.hashes) for name, a in inputs.items()},
            )
            if first := read_entry(home):  # another sweep built it while this one was stopped
                return first
            (draft / "entry.json").write_text(entry.model_dump_json(), encoding="utf-8")
            draft.rename(home / "done")
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return entry


def _files(folder: Path) -> dict[str, tuple[int, int]]:
    found = {str(p.relative_to(folder)): p.stat() for p in folder.rglob("*") if p.is_file()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in found.items()}


def link_files(source: Path, target: Path, copy: bool = False) -> None:
    """Hard links cost no space. With `copy`, or across file systems, it copies instead."""

    def link(existing: str, new: str) -> None:
        Path(new).unlink(missing_ok=True)
        with suppress(OSError):
            if not (copy or new.endswith(".data")):  # onnx refuses a side file that has two links
                return os.link(existing, new)
        shutil.copyfile(existing, new)
        return None

    shutil.copytree(source, target, copy_function=link, dirs_exist_ok=True)
