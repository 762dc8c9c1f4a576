"""Tuning records: one JSON line for each trial, in the order that they ran."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import PositiveFloat, ValidationError

from infersweep.base.files import write_whole
from infersweep.errors import InputError
from infersweep.manifest import Record
from infersweep_tvm.machine import Machine

RECORDS = "tuning.jsonl"


class Trial(Record):
    format_version: Literal[1] = 1
    kernel: str
    schedule: dict[str, int]
    machine: Machine
    seconds: PositiveFloat | None = None
    default_seconds: PositiveFloat | None = None
    """The time of the kernel's default schedule, measured alternately with this one."""
    error: str = ""

    @property
    def cost(self) -> float:
        """The time relative to the default's, which cancels drift in the machine's speed."""
        if self.seconds and self.default_seconds:
            return self.seconds / self.default_seconds
        return float("inf")


def read_trials(path: Path) -> list[Trial]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"tuning.records: cannot read {path}: {error}") from None
    trials = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                trials.append(Trial.model_validate_json(line))
        except ValidationError as error:
            problem = error.errors()[0]
            if trials and number == len(lines) and problem["type"] == "json_invalid":
                break  # the tuner was killed as it wrote this line
            raise InputError(
                f"{path}, line {number}: not a tuning record that this version reads "
                f"({' '.join(map(str, (*problem['loc'], problem['msg'])))}). Give the "
                f"convert/{RECORDS} of a tuned job."
            ) from None
    return trials


def surviving_trials(journal: Path) -> list[Trial]:
    """The trials before the journal's first damaged line."""
    trials = []
    with suppress(OSError, ValidationError):
        for line in journal.read_bytes().splitlines():
            trials.append(Trial.model_validate_json(line))
    return trials


def write_trials(path: Path, trials: Iterable[Trial]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, "".join(map(_line, trials)))


def append_trial(path: Path, trial: Trial) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(trial))


def _line(trial: Trial) -> str:
    return trial.model_dump_json() + "\n"
