"""The search's decisions, its records, and tuned jobs from end to end."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infersweep.base.hardware import this_cpu
from infersweep.errors import InputError, JobError
from infersweep.manifest import Tuning
from infersweep_tvm.kernels.base import grid
from infersweep_tvm.machine import Machine
from infersweep_tvm.tuning.records import Trial, read_trials, write_trials
from infersweep_tvm.tuning.search import Search, Space
from support.tiny_models import graph

HERE = Machine(cpu="test", mcpu=None, threads=2)


def searched(**settings):
    """A made-up model: `large` takes nine times as long as `small`, and both like 7 by 3."""
    schedules = list(grid(height=range(1, 15), vectors=range(1, 7), blocks=range(1, 9)))
    spaces = {
        name: Space({"height": 1, "vectors": 1, "blocks": 0}, schedules, seconds, [seconds])
        for name, seconds in (("large", 9), ("small", 1))
    }
    search = Search(spaces, Tuning(**settings))
    while proposal := search.propose():
        name, one = proposal
        cost = 0.5 + (abs(one["height"] - 7) + abs(one["vectors"] - 3) + one["blocks"] - 1) / 20
        trial = Trial(kernel=name, schedule=one, machine=HERE, seconds=cost, default_seconds=1)
        search.learn(trial)
        yield trial


@settings(max_examples=6)
@given(st.sampled_from(["xgb", "random", "grid"]), st.integers(0, 99))
def test_trials_go_where_the_time_is_and_never_repeat(tuner, seed):
    trials = list(islice(searched(tuner=tuner, seed=seed), 100))
    assert 80 <= Counter(trial.kernel for trial in trials)["large"] <= 95
    assert len({(t.kernel, *t.schedule.values()) for t in trials}) == 100
    assert list(islice(searched(tuner=tuner, seed=seed), 30)) == trials[:30]


def test_the_cost_model_beats_chance():
    def best(tuner, seed):
        return min(trial.cost for trial in islice(searched(tuner=tuner, seed=seed), 70))

    assert sum(best("xgb", seed) for seed in range(4)) < sum(best("random", s) for s in range(4))


def test_early_stopping_and_an_empty_space_end_the_search():
    assert len(list(searched(tuner="grid"))) == 2 * 14 * 6 * 8
    assert len(list(searched(tuner="grid", early_stopping=3))) == 2 * (1 + 3)


RECORD = (
    '{"format_version":1,"kernel":"product_1","schedule":{"height":4},'
    '"machine":{"cpu":"x","mcpu":null,"threads":2},"seconds":1.0,"default_seconds":2.0,"error":""}'
)


@pytest.mark.parametrize("text", ["{0}\n", "\ufeff{0}\r\n\r\n", "{0}", '{0}\n{{"format_ver'])
def test_records_read_as_saved_or_as_a_kill_left_them(tmp_path, text):
    (tmp_path / "r.jsonl").write_bytes(text.format(RECORD).encode())
    assert [trial.cost for trial in read_trials(tmp_path / "r.jsonl")] == [0.5]


def test_kernel_names_stay_as_stored_records_have_them(tmp_path):
    from test_tvm_kernels import declare, lowered, model_of

    model = model_of(declare(x=(1, 8, 9, 9)), "c = Conv(x, w)", "y = Relu(c)", w=(16, 8, 3, 3))
    assert [launch.workload.name for launch in lowered(model, tmp_path).launches] == [
        "elementwise_f42b0ba040f1",
        "convolution_1fdb44e69e33",
        "elementwise_53d0c3b2b5af",
    ]


@pytest.fixture
def model(tmp_path):
    text = """(float[1, 1, 24, 24] x) => (float[1, 32, 11, 11] y) {
        a = Conv<strides=[2, 2]>(x, w0) \n b = Conv<pads=[1, 1, 1, 1]>(a, w1) \n y = Relu(b) }"""
    seed = random.Random(tmp_path.name).getrandbits(32)  # a search of its own for each test
    onnx.save(graph(text, seed=seed, w0=(32, 1, 3, 3), w1=(32, 32, 3, 3)), tmp_path / "m.onnx")
    return f"model.source={tmp_path}/m.onnx", "tuning.repeat=1", "tuning.tuner=random"


@pytest.mark.real
def test_jobs_share_one_search_and_its_records_carry_over(sweep, model, tmp_path):
    results = sweep(*model, "backend=onnxruntime,tvm", "tuning.trials=0,6,3")
    assert list(results) == ["onnxruntime", "tvm", "tvm-trials_6", "tvm-trials_3"]
    assert {result.status for result in results.values()} == {"ok"}
    file = tmp_path / "out/tvm-trials_6/convert/tuning.jsonl"
    trials = read_trials(file)
    assert [trial.error for trial in trials] == [""] * 6
    assert read_trials(tmp_path / "out/tvm-trials_3/convert/tuning.jsonl") == trials[:3]
    tuned = results["tvm-trials_6"]
    assert tuned.variant.tuning_trials == tuned.metrics["tuning_trials_run"] == 6
    assert tuned.metrics["kernels_found"] == 2 >= tuned.metrics["kernels_tuned"] >= 1
    assert tuned.metrics["tuning_speedup"] >= 1
    steps, latencies = zip(*tuned.curves["tuning_latency_ms"], strict=True)
    assert (steps[0], steps[-1], list(latencies)) == (0, 6, sorted(latencies, reverse=True))

    before = file.read_bytes()
    sweep(*model, "backend=tvm", "tuning.trials=2", f"tuning.records={file}", folder="more")
    longer = read_trials(tmp_path / "more/tvm-trials_2/convert/tuning.jsonl")
    assert (file.read_bytes(), longer[:6]) == (before, trials)
    assert len({(t.kernel, *t.schedule.items()) for t in longer}) == 8

    foreign = [trial.replace(machine=HERE, seconds=1e-9) for trial in trials]
    write_trials(tmp_path / "r.jsonl", [*foreign, foreign[0].replace(kernel="product_0")])
    results = sweep(*model, "backend=tvm", f"tuning.records={tmp_path}/r.jsonl", folder="foreign")
    applied = results["tvm-trials_0"]
    assert (applied.status, applied.metrics["tuning_trials_run"]) == ("ok", 0)
    assert "another CPU or thread count: 2 threads of test" in applied.notes[0]
    assert "1 of the 7 trials" in applied.notes[1]


def test_a_file_that_holds_no_records_is_refused_before_any_work(sweep, model, tmp_path):
    (tmp_path / "r.jsonl").write_text('{"input": ["llvm", "conv2d"]}\n')
    with pytest.raises(InputError, match="line 1: not a tuning record"):
        sweep(*model, "backend=tvm", f"tuning.records={tmp_path}/r.jsonl")
    assert not (tmp_path / "out").exists()


@pytest.mark.real
def test_killed_while_tuning_it_goes_on_from_its_records(sweep, model, tmp_path, cache_dir):
    overrides = *model, "backend=tvm", "tuning.trials=12"
    command = [sys.executable, "-m", "infersweep", *overrides, f"cache_dir={cache_dir}"]
    file = tmp_path / "killed/tvm-trials_12/convert/tuning.jsonl"
    with subprocess.Popen([*command, "output_dir=killed"], cwd=tmp_path) as process:
        while process.poll() is None and not (file.exists() and len(read_trials(file)) >= 3):
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    early = read_trials(file)
    sweep(*overrides)
    whole = read_trials(tmp_path / "out/tvm-trials_12/convert/tuning.jsonl")
    assert (len(early) < 12, len(whole), whole[: len(early)]) == (True, 12, early)


@pytest.mark.parametrize(
    ("fault", "message"), [("crash", "crashed"), ("hang", "No answer"), ("wrong", "is off by")]
)
@pytest.mark.real
def test_a_bad_candidate_costs_one_trial(tmp_path, fault, message):
    script = "import sys, test_tuning; test_tuning.measure_with_a_fault(*sys.argv[1:])"
    done = subprocess.run(  # a process in which no other test has started TVM's threads
        [sys.executable, "-c", script, tmp_path, fault],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
    )
    failure, success = done.stdout.splitlines()
    assert (message in failure, success) == (True, "measured")


def measure_with_a_fault(folder, fault):
    from test_tvm_kernels import declare, lowered, model_of

    from infersweep_tvm.kernels.product import Product
    from infersweep_tvm.target import llvm_target, processor_of
    from infersweep_tvm.tuning.bench import KernelTimer

    model = model_of(declare(x=(8, 16)), "y = MatMul(x, w)", w=(16, 32))
    (launch,) = lowered(model, Path(folder)).launches
    processor = processor_of(llvm_target(), 1)
    bad, good, *_ = launch.workload.kernel.alternatives(processor)
    pack = Product.pack

    def faulty_pack(self, weights, schedule, processor):
        if schedule == bad:
            {"crash": os.abort, "hang": lambda: time.sleep(60), "wrong": lambda: None}[fault]()
            weights = weights * 1.01
        return pack(self, weights, schedule, processor)

    Product.pack = faulty_pack
    bench = KernelTimer(llvm_target(), processor, Tuning(timeout=2), weight_bytes=1 << 16)
    for schedule in (bad, good):
        try:
            print("measured" if min(bench.measure(launch, schedule)) > 0 else "", flush=True)
        except JobError as error:
            print(error, flush=True)


def test_code_that_this_cpu_cannot_run_is_unsupported(sweep, model):
    if this_cpu().architecture != "x86_64":
        pytest.skip("names x86 CPUs")
    results = sweep(*model, "backend=tvm", "backend.mcpu=bdver2,x86-64-v2,pentium9")
    assert results["tvm-mcpu_x86-64-v2"].status == "ok"
    assert "needs fma4" in results["tvm-mcpu_bdver2"].reason
    assert {results[f"tvm-mcpu_{name}"].status for name in ("bdver2", "pentium9")} == {
        "unsupported"
    }
