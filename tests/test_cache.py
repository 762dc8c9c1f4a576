import pkgutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infersweep import cache, steps
from infersweep.digests import digest
from infersweep.steps import Step
from infersweep.workers import Reply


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


SETTINGS = st.dictionaries(st.text(max_size=2), st.none() | st.integers() | st.text(max_size=2))


@given(SETTINGS, SETTINGS)
def test_keys_are_equal_only_for_equal_settings(one, other):
    assert digest(one) == digest(dict(reversed(one.items())))
    step = Step("test_cache:write", one, "any")
    assert (step.digest == replace(step, arguments=other).digest) == (one == other)
    assert step.digest == replace(step, context=other).digest
