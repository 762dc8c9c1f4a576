"""Uses a model as a service does. It runs as a script, so that a crash fails only its test.

python service.py threads|reload FOLDER...
"""

import os
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import infersweep

_THREADS, _CALLS = 4, 2000
_WORDS = ["good", "bad", "film", "plot", "very", "dull"]


def threads(export: Path) -> None:
    sample = dict(np.load("inputs.npz"))
    given: list[Any] = [_varied(sample, seed) for seed in range(7)]
    if "input_ids" in sample:  # some are cut, which changes a setting of the tokenizer
        given += [" ".join((_WORDS * 200)[start : start + 3**start]) for start in range(7)]
    sys.path.insert(0, str(export))
    for predict in (infersweep.load(export), runpy.run_path(str(export / "run.py"))["load"]()):
        serial, cores = list(map(predict, given)), os.sched_getaffinity(0)
        with ThreadPoolExecutor(_THREADS) as pool:
            answers = pool.map(predict, (given[n % len(given)] for n in range(_CALLS)))
            for number, answer in enumerate(answers):
                np.testing.assert_equal(answer, serial[number % len(given)], "another's answer")
            assert pool.submit(os.sched_getaffinity, 0).result() == cores, "it pinned its caller"


def reload(first: Path, second: Path) -> None:
    sample, served = dict(np.load("inputs.npz")), Path("served")
    expected = [infersweep.load(export)(sample) for export in (first, second)]
    assert str(expected[0]) != str(expected[1])
    predictors = []
    for export in (first, second):
        shutil.rmtree(served, ignore_errors=True)
        predictors.append(infersweep.load(shutil.copytree(export, served)))
    sys.path.insert(0, str(first))
    with ThreadPoolExecutor(_THREADS) as pool:  # both in one process, and loaded at the same time
        loads = [runpy.run_path(str(export / "run.py"))["load"] for export in (first, second)]
        predictors += pool.map(lambda load: load(), loads)
    shutil.rmtree(served)
    os.chdir("/")
    for predict, answer in zip(predictors, expected * 2, strict=True):
        np.testing.assert_equal(predict(sample), answer, "it is not the model that was loaded")
        if "input_ids" in sample:
            predict("good film")


def _varied(sample: dict[str, Any], seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    if "input_ids" in sample:
        return sample | {"input_ids": random.integers(5, 10, sample["input_ids"].shape)}
    return {name: random.standard_normal(a.shape, np.float32) for name, a in sample.items()}


if __name__ == "__main__":
    checks: dict[str, Any] = {"threads": threads, "reload": reload}
    checks[sys.argv[1]](*map(Path, sys.argv[2:]))
