"""Raw text to answer on SST-2 dev: the variant that `experiment=best` recommends, against
Transformers' own pipeline. Each has a process of its own, and they take turns.

python benchmarks/pipeline_against_transformers.py
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import infersweep

DATA = Path(os.environ["INFERSWEEP_TEST_DATA"], "sst2")
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROUNDS = 3


def median_seconds(which: str, number: str) -> float:
    if which == "transformers":
        from transformers import pipeline

        answer = pipeline("text-classification", MODEL)
    else:
        answer = infersweep.load(which)
    lines = (DATA / "dev.tsv").read_text().splitlines()[1:]
    samples = []
    for line in lines[int(number) :: ROUNDS]:
        start = time.perf_counter()
        answer(line.partition("\t")[0])
        samples.append(time.perf_counter() - start)
    return median(samples[10:])


def main() -> None:
    with TemporaryDirectory() as scratch:
        data = f"dataset.path={DATA}/dev.tsv", f"calibration.path={DATA}/train_500.tsv"
        places = f"output_dir={scratch}/out", f"mlflow.tracking_uri=sqlite:///{scratch}/mlflow.db"
        table = infersweep.sweep(["experiment=best", f"model.source={MODEL}", *data, *places])
        print(table[["job", "status", "latency_p50_ms", "accuracy", "recommended"]].to_string())
        rounds = [
            [
                float(subprocess.check_output([sys.executable, __file__, which, str(number)]))
                for which in ("transformers", f"{scratch}/out")
            ]
            for number in range(ROUNDS)
        ]
    theirs, ours = (median(column) * 1e3 for column in zip(*rounds, strict=True))
    print(f"Transformers {theirs:.3g} ms, ours {ours:.3g} ms: {theirs / ours:.2f} times as fast")
    print(table.cpu[0])


if __name__ == "__main__":
    print(median_seconds(*sys.argv[1:])) if sys.argv[1:] else main()
