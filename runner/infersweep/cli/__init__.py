"""The command line. A first word names a command; anything else is a sweep."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from infersweep.base.files import near, require_working_folder
from infersweep.cli.commands import COMMANDS
from infersweep.errors import InputError, suggest

if TYPE_CHECKING:
    from infersweep.results.verdict import Verdict

USAGE = """\
Find the way of running your model that is fastest on this machine and still right.

  infersweep experiment=demo
  infersweep experiment=path/to/mine.yaml
  infersweep model.source=FOLDER backend=onnxruntime,tvm quantization=none,dynamic_int8 \\
             input_shape=1x64,1x128 dataset.path=dev.tsv
  infersweep model.source=net.onnx input_shape=data:1x3x224x224 'dynamic_dims=[1,2,3]' backend=tvm

Commas sweep: every combination is a job. Hydra's -m is accepted and changes nothing.
Exit status: 0 with a recommendation and no failed job, 2 for bad input, else 1.
"""
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        require_working_folder()
        if words and words[0] in COMMANDS:
            return COMMANDS[words[0]](words[1:])
        return _sweep([word for word in words if word not in ("-m", "--multirun")])
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _sweep(overrides: Sequence[str]) -> int:
    if not overrides or {"-h", "--help"} & set(overrides):
        print(_help())
        return 0 if overrides else 2
    if "--version" in overrides:
        from infersweep.base.digests import library_version

        print(f"infersweep {library_version('infersweep')}")
        return 0
    if overrides[0].isalpha():
        raise InputError(f"There is no command {overrides[0]}. {suggest(overrides[0], COMMANDS)}")

    from infersweep.cli.sweeping import run_sweep

    outcome = run_sweep(overrides, _announce)

    from infersweep.results.verdict import succeeded

    for model in outcome.models:
        print(f"MLflow model: {model}")
    again = f"Run the same command with output_dir={near(outcome.folder)}"
    if outcome.tracking_error:
        print(f"MLflow failed: {outcome.tracking_error}\n{again} to log them.", file=sys.stderr)
    if outcome.interrupted:
        print(f"Interrupted. {again} to go on.", file=sys.stderr)
        return INTERRUPTED
    return 0 if succeeded(outcome.verdicts) else 1


def _announce(folder: Path, verdicts: list["Verdict"]) -> None:
    from infersweep.report.table import print_verdicts

    print_verdicts(verdicts)
    print(f"\nResults: {near(folder)}; its report.html has the charts.", flush=True)


def _help() -> str:
    from infersweep.backend import backend_options
    from infersweep.compose.manifests import CONF, GROUPS, choices

    commands = "\n".join(f"  {name:8} {command.__doc__}" for name, command in COMMANDS.items())
    groups = "\n".join(f"  {group}: {', '.join(choices(group))}" for group in GROUPS)
    sections = (CONF / "config.yaml").read_text(encoding="utf-8").split("\n\n")
    keys = "\n\n".join(sections[1:-1])  # between the groups and Hydra's own settings
    own = "".join(f"  {key + ': null':25} # {text}\n" for key, text in backend_options().items())
    keys = keys.replace("backend:\n", f"backend:\n{own}")
    parts = f"Commands, each with its own --help:\n{commands}", f"Groups:\n{groups}"
    return USAGE + "\n" + "\n\n".join([*parts, "Keys, with their defaults:", keys])
