"""The command line."""

import signal
import sys
from collections.abc import Sequence

from infersweep.compose import CONF, GROUPS, choices
from infersweep.digests import library_version
from infersweep.errors import InputError

USAGE = """\
Find the way of running your model that is fastest on this machine and still right.

  infersweep experiment=demo
  infersweep experiment=path/to/mine.yaml
  infersweep model.source=FOLDER backend=onnxruntime,tvm quantization=none,dynamic_int8 \\
             input_shape=1x64,1x128 dataset.path=dev.tsv
  infersweep model.source=net.onnx input_shape=data:1x3x224x224 backend=onnxruntime,tvm

Commas sweep: every combination is a job. Hydra's -m is accepted and changes nothing.
Exit status: 0 with a recommendation and no failed job, 2 for bad input, else 1.
"""
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else arguments
    words = [word for word in words if word not in ("-m", "--multirun")]
    if not words or {"-h", "--help"} & set(words):
        print(_help())
        return 0 if words else 2
    if "--version" in words:
        print(f"infersweep {library_version('infersweep')}")
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _sweep(words)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


def _sweep(overrides: Sequence[str]) -> int:
    from infersweep.sweeping import run_sweep

    outcome = run_sweep(overrides)

    from infersweep.judge import succeeded
    from infersweep.table import print_verdicts

    print_verdicts(outcome.verdicts)
    shown = outcome.folder
    if shown.is_relative_to(shown.cwd()):
        shown = shown.relative_to(shown.cwd())
    print(f"\nResults: {shown}")
    again = f"Run the same command with output_dir={shown}"
    if outcome.tracking_error:
        print(f"MLflow failed: {outcome.tracking_error}\n{again} to log them.", file=sys.stderr)
    if outcome.interrupted:
        print(f"Interrupted. {again} to go on.", file=sys.stderr)
        return INTERRUPTED
    return 0 if succeeded(outcome.verdicts) else 1


def _help() -> str:
    groups = "\n".join(f"  {group}: {', '.join(choices(group))}" for group in GROUPS)
    sections = (CONF / "config.yaml").read_text(encoding="utf-8").split("\n\n")
    keys = "\n\n".join(sections[1:-1])  # between the groups and Hydra's own settings
    return f"{USAGE}\nGroups:\n{groups}\n\nKeys, with their defaults:\n\n{keys}"
