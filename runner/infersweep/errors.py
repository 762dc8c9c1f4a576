"""The errors whose message is written for the user."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import ClassVar, Literal

Status = Literal["ok", "unsupported", "mismatch", "failed", "timeout"]


class InfersweepError(Exception):
    """Its message names the cause and the fix, so it is shown without a traceback."""

    def __init__(self, message: str = "") -> None:
        super().__init__(_without_passwords(message))  # a typo can put a URL in any message


class InputError(InfersweepError):
    """A bad manifest or input file. It stops the sweep before any work, with exit status 2."""


class JobError(InfersweepError):
    """Ends one job, with `status` and this reason. The other jobs go on."""

    status: ClassVar[Status] = "failed"


class UnsupportedError(JobError):
    status = "unsupported"


class MismatchError(JobError):
    status = "mismatch"


class TimedOutError(JobError):
    status = "timeout"


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    if nearest := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from: {listing(by_lower_case.values())}."


def listing(items: Iterable[object], most: int = 20) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def in_brief(error: object) -> str:
    """Shortens an error to one line. It keeps the end, where native libraries put the cause."""
    text = " ".join(str(error).split())
    return text if len(text) <= 500 else f"{text[:150]} ... {text[-350:]}"


def without_secrets(text: str) -> str:
    """Drops the user, password and query of each address in it."""
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", _without_passwords(text))


def _without_passwords(text: str) -> str:
    """Also finds URLs that were mangled: Path drops a slash, and Hydra splits at a comma."""
    text = re.sub(r"(://|:/(?=[^\s/]*:))\S*@", r"\1", text)
    return re.sub(r"(://)[^\s/:\[]+:(?!\d+(?![^\s/'\",.?)]))[^\s/'\"]+", r"\1...", text)
