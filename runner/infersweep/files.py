"""Writes a file so that no reader, and no kill, finds half of it."""

from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """It replaces the file, and so never writes into one that is linked to the cache."""
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8", newline="")
    draft.replace(path)
