"""Are the intervals true? Times MobileNetV3 against itself, and against copies slowed on purpose.

python benchmarks/trust.py quiet|busy [SWEEPS]    # `busy` adds a neighbour that comes and goes
"""

import multiprocessing
import os
import random
import sys
import time
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

PLUGIN = str(Path(__file__).parent.parent / "tests/support/plugin")  # a backend that can be slow
sys.path.insert(0, PLUGIN)
os.environ["PYTHONPATH"] = os.pathsep.join([PLUGIN, *filter(None, [os.environ.get("PYTHONPATH")])])

from infersweep.base.progress import Progress  # noqa: E402
from infersweep.compose.manifests import compose  # noqa: E402
from infersweep.plan.expansion import plan  # noqa: E402
from infersweep.report.comparison import compare  # noqa: E402
from infersweep.report.finish import finish  # noqa: E402
from infersweep.results.records import write_result  # noqa: E402
from infersweep.run.runner import claim_for, run  # noqa: E402
from infersweep.workers.pool import Workers  # noqa: E402


def neighbour() -> None:
    while True:
        end = time.monotonic() + random.uniform(0.2, 2)
        while time.monotonic() < end:
            pass
        time.sleep(random.uniform(0.2, 2))


def main(mode: str, count: str = "40") -> None:
    if mode == "busy":
        multiprocessing.Process(target=neighbour, daemon=True).start()
    model = Path(os.environ["INFERSWEEP_TEST_DATA"], "onnx/mobilenetv3-small/model.onnx")
    overrides = [f"model.source={model}", "input_shape=1x3x224x224", "baseline=faulty"]
    overrides += ["backend=faulty", "backend.fault=plus0,plus10", "measure.seconds=1.5"]
    with TemporaryDirectory() as scratch, Workers() as workers:
        folders = [Path(scratch, str(number)) for number in range(int(count))]
        verdicts = []
        for folder in folders:
            jobs = plan(compose(overrides, folder))
            run(jobs, workers, Progress(), claim_for(jobs))
            verdicts += finish(folder)
        _, twins, slowed = zip(*([r.metrics for r in v.results] for v in verdicts), strict=True)
        held = sum(twin["speedup_low"] <= 1 <= twin["speedup_high"] for twin in twins)
        width = median(twin["speedup_high"] / twin["speedup_low"] - 1 for twin in twins)
        print(
            f"Of {count} sweeps, the twin's interval held 1.0 in {held}; median width {width:.1%}"
        )
        print(f"10% slower was found in {sum(one['speedup_high'] < 1 for one in slowed)}")
        print(f"Called busy: {sum('was busy' in ' '.join(v.caveats) for v in verdicts)}")

        def regressions() -> int:
            pairs = product(folders[::2], folders[1::2])
            return sum(any(change.regressed for change in compare(*pair)) for pair in pairs)

        print(f"compare failed {regressions()} of {(len(folders) // 2) ** 2} pairs of equal sweeps")
        for scale in (1.15, 2):
            for folder, verdict in zip(folders[1::2], verdicts[1::2], strict=True):
                job = verdict.results[1]
                metrics = job.metrics | {"latency_p50_ms": job.metrics["latency_p50_ms"] * scale}
                rounds = tuple(ms * scale for ms in job.round_medians_ms)
                write_result(
                    folder / job.job, job.replace(metrics=metrics, round_medians_ms=rounds)
                )
            print(f"and {regressions()} once one job's times were scaled by {scale}")
        print(verdicts[0].results[0].cohort.cpu)


if __name__ == "__main__":
    main(*sys.argv[1:])
