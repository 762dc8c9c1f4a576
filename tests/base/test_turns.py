"""Processes take turns fairly, and none can hold the others up for ever."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from infersweep.base import progress, turns
from infersweep.base.turns import turn
from infersweep.run.cluster.node import having_node
from infersweep.serving import host

HOLD = """
import pathlib, sys, time
from infersweep.base.turns import turn
with turn(pathlib.Path(sys.argv[1]), alone=True):
    print(flush=True)
    time.sleep(60)
"""


@pytest.fixture
def holder(tmp_path):
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        yield other
        other.kill()


def test_a_new_build_does_not_pass_a_waiting_timer(tmp_path):
    order = []

    def take(name, alone):
        with turn(tmp_path, alone=alone):
            order.append(name)

    with ThreadPoolExecutor() as pool, turn(tmp_path, alone=False):
        take("beside", alone=False)
        for count, (name, alone) in enumerate([("timer", True), ("build", False)], 2):
            pool.submit(take, name, alone)
            while len(list(tmp_path.glob("[0-9]*"))) < count:
                time.sleep(0.001)
        time.sleep(0.05)
        assert order == ["beside"]
    assert (order, list(tmp_path.iterdir())) == (["beside", "timer", "build"], [])


def test_a_turn_alone_overlaps_no_other(tmp_path):
    inside = []

    def take(number):
        with turn(tmp_path, alone=(alone := number % 3 == 0)):
            inside.append(alone)
            time.sleep(0.001)
            seen = list(inside)
            inside.remove(alone)
        return len(seen) == 1 or not any(seen)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(take, range(150)))


@pytest.mark.parametrize("stop", [signal.SIGSTOP, signal.SIGKILL])
def test_a_wait_names_the_holder_and_ends_if_that_stops(tmp_path, holder, monkeypatch, stop):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0)
    heard = []

    def on_wait(whom):
        if not heard:
            holder.send_signal(stop)
            monkeypatch.setattr(turns, "STALE_SECONDS", 0.2 if stop == signal.SIGSTOP else 999)
        heard.append(whom)

    with turn(tmp_path, alone=False, on_wait=on_wait):
        assert (heard[0].startswith(f"process {holder.pid} of "), heard[-1]) == (True, "")


def test_a_long_wait_is_never_silent(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_LONGEST_SILENCE", 0.05)
    with progress.Progress() as shown:
        shown.waiting("tvm", "is ahead", "process 7")
        time.sleep(0.5)
    assert capsys.readouterr().err.count("tvm: waiting for process 7, which is ahead") > 1


def test_a_nodes_jobs_take_turns_without_sharing_a_folder():
    entered = threading.Event()

    def job():
        with having_node():
            entered.set()

    with having_node():
        threading.Thread(target=job).start()
        assert not entered.wait(0.2)
    assert entered.wait(60)


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/docker/1", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}),
    ],
)
def test_cores_are_those_of_the_cpuset_and_the_quota(tmp_path, monkeypatch, groups, files):
    files |= {"own": groups, "cpu,cpuacct/cpu.cfs_period_us": "100000"}
    files |= {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name, path in {"_CGROUPS": "", "_CPUS": "", "_OWN_CGROUPS": "own"}.items():
        monkeypatch.setattr(host, name, tmp_path / path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4, 5, 6})
    assert (host.allowed_cpus(), host.usable_cpus()) == (((0, 1, 6), (4, 5)), 2)
