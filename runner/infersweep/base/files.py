"""Writes files whole, and names paths as a user would."""

import os
import secrets
from pathlib import Path

from infersweep.errors import InputError


def write_whole(path: Path, text: str) -> None:
    """Replaces the file, so that no reader and no kill finds half of it, and no link changes."""
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def expanded(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise InputError(f"{path} needs a home folder, and there is none. Set HOME.") from None


def require_working_folder() -> None:
    try:
        Path.cwd()
    except FileNotFoundError:
        raise InputError("The working folder was deleted. Change to one that exists.") from None


def near(path: Path) -> str:
    """From the working folder, if the path lies in it."""
    try:
        return os.fspath(path.absolute().relative_to(Path.cwd()))
    except (ValueError, FileNotFoundError):
        return os.fspath(path)
