"""A TVM session in a service: called from any thread, beside others, while its folder changes."""

import gc
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from infersweep.workers.isolation import isolated
from infersweep_tvm.library import tvm
from infersweep_tvm.session import LIBRARY, TvmSession
from support.compiled import built
from support.graphs import model_of

FEED = {"x": np.full((256, 256), -2, np.float32)}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("artifacts")
    for name in ("Abs", "Relu"):
        built(model_of("float[256, 256] x", f"y = {name}(x)"), home / name, FEED)
    return home


def answer(session):
    return set(np.unique(session.run(FEED)["y"]))


def in_new_thread(work):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(work).result()


def thread_count(at_most=None):
    """Waits for threads that are ending."""
    deadline = time.monotonic() + 5
    while at_most and thread_count() > at_most and time.monotonic() < deadline:
        time.sleep(0.01)
    return len(list(Path("/proc/self/task").iterdir()))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_each_session_keeps_its_thread_count_in_any_thread(folders, counts):
    def call(session):
        cores, seen = os.sched_getaffinity(0), set()
        pool_size = tvm.get_global_func("runtime.NumThreads")
        session.machine.set_instrument(lambda *_: seen.add(pool_size()))
        assert (answer(session), os.sched_getaffinity(0)) == ({2}, cores)
        return seen

    def serve():
        sessions = {count: TvmSession(folders / "Abs", count) for count in counts}
        for count, session in sessions.items():
            assert call(session) == in_new_thread(lambda s=session: call(s)) == {count}

    in_new_thread(serve)


def test_a_thread_for_each_request_leaves_no_threads(folders):
    session = TvmSession(folders / "Abs", 2)
    before, release = thread_count(), threading.Event()
    lock, answers = threading.Lock(), []

    def request(session):
        with lock:
            answers.append(answer(session))
        release.wait()

    callers = [threading.Thread(target=request, args=[session], daemon=True) for _ in range(8)]
    for caller in callers:
        caller.start()
    while len(answers) < 8 and all(caller.is_alive() for caller in callers):
        time.sleep(0.01)
    during = thread_count()
    release.set()
    for caller in callers:
        caller.join()
    assert answers == [{2}] * 8
    assert during <= before + 8 + 2
    del session
    gc.collect()
    assert thread_count(at_most=before) <= before


def test_it_answers_after_a_fork(folders):
    def serve():
        session = TvmSession(folders / "Abs", 2)
        return answer(session), isolated(lambda: answer(session), timeout=20)

    assert in_new_thread(serve) == ({2}, {2})


def test_a_folder_may_be_overwritten_and_deleted(folders, tmp_path):
    shutil.copytree(folders / "Abs", tmp_path / "job")
    first = TvmSession(tmp_path / "job", 1)
    shutil.copytree(folders / "Relu", tmp_path / "job", dirs_exist_ok=True)
    second = TvmSession(tmp_path / "job", 1)
    (tmp_path / "job" / LIBRARY).write_bytes(b"")
    shutil.rmtree(tmp_path / "job")
    assert (answer(first), answer(second)) == ({2}, {0})
