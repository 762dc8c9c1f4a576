"""The commands besides a sweep. Each imports only what it needs, so that it starts quickly."""

import json
import os
import re
import time
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from infersweep.base.files import expanded
from infersweep.errors import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "": 86_400}
_BYTES = {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "": 1e6}


def inspect(words: Sequence[str]) -> int:
    """MODEL: its inputs, outputs, size and operators"""
    parser = ArgumentParser("infersweep inspect")
    parser.add_argument(
        "model", help="an .onnx or .pt2 file, a checkpoint or adapter folder, or a Hub id"
    )
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args(words)

    from infersweep.cli import inspection

    found = inspection.inspect(arguments.model)
    print(json.dumps(asdict(found), indent=2, ensure_ascii=False) if arguments.json else found)
    return 0


def predict(words: Sequence[str]) -> int:
    """JOB_DIR INPUT: the job's answer for a text, an image or an .npz"""
    from infersweep import shipping
    from infersweep.serving.predictor import command
    from infersweep.workers.pool import QUIET_LIBRARIES

    os.environ.update(QUIET_LIBRARIES)
    folder, *rest = words if words and not words[0].startswith("-") else ["", *words]
    return command(partial(shipping.load, Path(folder)), "infersweep predict JOB_DIR", rest)


def export(words: Sequence[str]) -> int:
    """JOB_OR_SWEEP_DIR DEST: a folder that runs without infersweep"""
    parser = ArgumentParser("infersweep export")
    parser.add_argument("folder", type=Path, help="a job's folder, or a sweep's for its winner")
    parser.add_argument("destination", type=Path, help="a new or empty folder")
    arguments = parser.parse_args(words)

    from infersweep import shipping

    result = shipping.export(arguments.folder, arguments.destination)
    if not result.meets_goal:
        print(f"warning: {result.job} does not meet the goal. {result.reason}")
    print(f"Exported {result.job} to {arguments.destination}. There:")
    print("  pip install -r requirements.txt\n  python run.py INPUT")
    return 0


def report(words: Sequence[str]) -> int:
    """SWEEP_DIR...: one table and page for one sweep or several"""
    parser = ArgumentParser("infersweep report")
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, help="default: in the one sweep's folder, or here")
    parser.add_argument("--examples", action="store_true", help="show the text of changed examples")
    arguments = parser.parse_args(words)

    from infersweep.report.joining import join
    from infersweep.report.page import write_page
    from infersweep.report.table import print_verdicts
    from infersweep.results.records import PAGE

    verdicts, folders = join(arguments.sweeps)
    if not verdicts:
        raise InputError("No job has finished yet. Run the sweep again to go on.")
    page = arguments.output or (Path() if arguments.sweeps[1:] else arguments.sweeps[0]) / PAGE
    page = page if page.suffix == ".html" else page / PAGE
    page.parent.mkdir(parents=True, exist_ok=True)
    write_page(page, verdicts, folders, arguments.examples)
    print_verdicts(verdicts)
    print(f"\nPage: {page}")
    return 0


def compare(words: Sequence[str]) -> int:
    """OLD_SWEEP_DIR NEW_SWEEP_DIR: a Markdown table, and exit 1 on a regression"""
    from infersweep.report.comparison import MAX_LOSS, MAX_SLOWDOWN, compare, markdown

    parser = ArgumentParser("infersweep compare", formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--max-slowdown", type=_share, default=MAX_SLOWDOWN, help="0.08 or 8%%")
    parser.add_argument("--max-loss", type=_share, default=MAX_LOSS, help="of the score")
    given = parser.parse_args(words)
    changes = compare(given.old, given.new, given.max_slowdown, given.max_loss)
    print(markdown(changes))
    return int(any(change.regressed for change in changes))


def cache(words: Sequence[str]) -> int:
    """[list|prune]: what the cache holds, or free it"""
    from infersweep.cache import pruning
    from infersweep.manifest import default_cache

    parser = ArgumentParser("infersweep cache", description="With no limit, prune frees it all.")
    parser.add_argument("action", nargs="?", choices=["list", "prune"], default="list")
    parser.add_argument("--cache-dir", type=Path, help="default: the one that sweeps use")
    seconds, size = partial(_amount, _SECONDS), partial(_amount, _BYTES)
    parser.add_argument("--older-than", type=seconds, help="unused for: 30d, 12h")
    parser.add_argument("--max-size", type=size, help="to keep: 20GB, 500MB")
    arguments = parser.parse_args([re.sub("^cache_dir=", "--cache-dir=", word) for word in words])
    folder = expanded(arguments.cache_dir or default_cache())
    age, size = arguments.older_than, arguments.max_size
    if arguments.action == "prune":
        removed = pruning.prune(folder, 0 if age is size is None else age, size)
        print(f"Removed {len(removed)} entries, {sum(i.size for i in removed) / 1e6:,.1f} MB.")
    held = pruning.items(folder)
    for item in held if arguments.action == "list" else ():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(item.used))
        print(f"{item.path.name[:12]}  {used}  {item.size / 1e6:9.1f} MB  {item.what}")
    print(f"{folder} holds {len(held)} entries, {sum(i.size for i in held) / 1e6:,.1f} MB.")
    return 0


def _share(text: str) -> float:
    if (share := _amount({"": 1, "%": 0.01}, text)) >= 1 and "%" not in text:
        raise ArgumentTypeError(f"write {text}% for a percentage, or a share under 1")
    return share


def _amount(units: Mapping[str, float], text: str) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z%]*)", text.lower())
    if not match or match[2] not in units:
        raise ArgumentTypeError(f"give a number and one of {', '.join(filter(None, units))}")
    return float(match[1]) * units[match[2]]


COMMANDS: dict[str, Callable[[Sequence[str]], int]] = {
    command.__name__: command for command in (inspect, predict, export, report, compare, cache)
}
