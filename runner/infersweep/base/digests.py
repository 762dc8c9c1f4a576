"""Content hashes: of files, of code, and of the values that make up a cache key."""

import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata, util
from pathlib import Path

from pydantic import BaseModel

_LARGE = 1 << 24  # bytes
_hashes: dict[object, str] = {}


def digest(value: object) -> str:
    """Hashes JSON-like data and records. An object with a `digest` stands for its content."""
    text = json.dumps(value, sort_keys=True, default=_as_data)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_data(value: object) -> object:
    if hasattr(value, "digest"):
        return value.digest
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} cannot be part of a cache key")


def digest_files(paths: Iterable[Path]) -> str:
    return digest(list(map(hash_file, paths)))


def hash_file(path: Path) -> str:
    """A file's SHA-256. A large file is read only once, however many hard links it has."""
    with path.open("rb") as file:
        stat = os.fstat(file.fileno())
        key = stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        if stat.st_size < _LARGE or key not in _hashes:  # a small one can change within a tick
            _hashes[key] = hashlib.file_digest(file, "sha256").hexdigest()
        return _hashes[key]


@cache
def digest_package(name: str) -> str:
    """Hashes the source of a top-level package or module, without importing it."""
    spec = util.find_spec(name)
    assert spec is not None, f"{name} is not installed"
    origin = Path(str(spec.origin))
    files = origin.parent.rglob("*.py") if spec.submodule_search_locations else [origin]
    return digest_files(sorted(files))


@cache
def library_version(distribution: str, path: tuple[str, ...] | None = None) -> str | None:
    """The version installed here, or on another Python's `path`. A -gpu build counts too."""
    for name in (distribution, f"{distribution}-gpu"):
        for found in metadata.distributions(name=name, path=list(path or sys.path)):
            return found.version
    return None
