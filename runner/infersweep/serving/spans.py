"""Reads entities from tags, as the CoNLL evaluation does."""

from collections.abc import Sequence

Span = tuple[str, int, int]
"""An entity's type, first word and last word."""


def spans(tags: Sequence[str]) -> list[Span]:
    """The entities in a sentence's IO, BIO or BIOES tags."""
    found: list[Span] = []
    is_open = False
    for index, tag in enumerate(tags):
        place, kind = (tag[0].upper(), tag[2:]) if tag[1:2] in ("-", "_") else ("I", tag)
        if tag.upper() == "O":
            is_open = False
            continue
        if is_open and place in "IEL" and found[-1][0] == kind:
            found[-1] = kind, found[-1][1], index
        else:
            found.append((kind, index, index))
        is_open = place in "BI"
    return found
