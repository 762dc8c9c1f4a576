import os
import pkgutil
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infersweep import cache, steps
from infersweep.base.digests import digest
from infersweep.base.files import locked
from infersweep.cache import pruning
from infersweep.cli import main
from infersweep.steps import Step
from infersweep.workers.pool import Reply


def write(out, *, text, before=None):
    if text == "fail":
        raise RuntimeError
    (out / "file").write_text(((before / "file").read_text() if before else "") + text)


def chain(first, second):
    before = Step("test_cache:write", {"text": first}, "any", ("numpy",))
    return Step("test_cache:write", {"text": second, "before": before}, "any")


@pytest.fixture
def build(tmp_path):
    def execute(call):
        run.made.append(call.arguments["text"])
        return Reply(pkgutil.resolve_name(call.function)(**call.arguments), seconds=1)

    def run(step):
        run.made = []
        return cache.build(step, tmp_path / "cache", execute)

    return run


def test_a_change_misses_for_exactly_the_steps_it_affects(build, monkeypatch):
    for step, made in [("ab", "ab"), ("ab", ""), ("ac", "c"), ("db", "db")]:
        artifact = build(chain(*step))
        assert ((artifact.folder / "file").read_text(), artifact.seconds) == (step, 2)
        assert build.made == list(made)
    monkeypatch.setattr(steps, "library_version", lambda name: "99")
    build(chain("a", "b"))
    assert build.made == ["a", "b"]


def test_a_failure_is_not_cached(build):
    for made in (["a", "fail"], ["fail"]):
        with pytest.raises(RuntimeError):
            build(chain("a", "fail"))
        assert build.made == made


def test_a_damaged_entry_is_rebuilt(build):
    (build(chain("a", "b")).folder / "file").write_text("")
    assert (build(chain("a", "b")).folder / "file").read_text() == "ab"
    assert build.made == ["b"]


def test_an_entry_that_was_changed_in_place_is_rebuilt(build):
    file = build(chain("a", "b")).folder / "file"
    file.write_text("xy")
    os.utime(file, (0, 0))  # a write moves the time, but a clock's tick may outlast this test
    assert (build(chain("a", "b")).folder / "file").read_text() == "ab"


def test_what_was_made_from_an_artifact_is_stale_once_that_comes_out_otherwise(build, tmp_path):
    def searched(found):  # no part of its key, as the luck of a search is not
        winner = Step("test_cache:write", {}, "any", context={"text": found})
        return winner, Step("test_cache:write", {"text": "!", "before": winner}, "any")

    for found, made in [("a", ["!"]), ("a", []), ("b", ["!"])]:
        winner, score = searched(found)
        shutil.rmtree(tmp_path / "cache/steps" / winner.digest, ignore_errors=True)
        build(winner)
        assert ((build(score).folder / "file").read_text(), build.made) == (f"{found}!", made)


def age(tmp_path, seconds):
    for path in (tmp_path / "cache/steps").iterdir():
        os.utime(path, (0, path.stat().st_mtime - seconds))


def test_pruning_goes_by_age_or_size_and_breaks_no_sweep_folder(build, tmp_path):
    cache.link_files(build(chain("a" * 1000, "b")).folder, tmp_path / "convert")
    age(tmp_path, 100)
    build(chain("c", "d"))
    assert pruning.prune(tmp_path / "cache", 200, 10_000) == []
    assert len(pruning.prune(tmp_path / "cache", 50, None)) == 2
    assert len(pruning.prune(tmp_path / "cache", None, 400)) == 1
    assert len(pruning.items(tmp_path / "cache")) == 1
    assert (tmp_path / "convert/file").read_text() == "a" * 1000 + "b"


def test_pruning_spares_what_a_running_sweep_uses(build, tmp_path):
    build(chain("a", "b"))
    age(tmp_path, 100)
    with cache.in_use(tmp_path / "cache"):
        used = build(chain("a", "c"))
        assert len(pruning.prune(tmp_path / "cache", 0, None)) == 1
        assert (used.folder / "file").read_text() == "ac"
    assert main(["cache", "prune", f"cache_dir={tmp_path}/cache"]) == 0
    assert pruning.items(tmp_path / "cache") == []


SETTINGS = st.dictionaries(st.text(max_size=2), st.none() | st.integers() | st.text(max_size=2))


@given(SETTINGS, SETTINGS)
def test_keys_are_equal_only_for_equal_settings(one, other):
    assert digest(one) == digest(dict(reversed(one.items())))
    step = Step("test_cache:write", one, "any")
    assert (step.digest == replace(step, arguments=other).digest) == (one == other)
    assert step.digest == replace(step, context=other).digest


def test_a_lock_behind_a_dangling_link_is_an_error(tmp_path):
    (tmp_path / "steps").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileExistsError), locked(tmp_path / "steps/entry"):
        pass
