"""Detects lone surrogates, which a Python string can hold but a tokenizer cannot read."""

import re


def unreadable(text: str) -> str:
    """Why the text is not valid Unicode, and the fix. Empty if it is valid."""
    if not (found := re.search("[\ud800-\udfff]", text)):
        return ""
    return (
        f"character {found.start() + 1} of a text is {found[0]!a}, a lone surrogate. It comes from "
        "an emoji that was cut in half, or from bytes that are not UTF-8. Remove it."
    )
