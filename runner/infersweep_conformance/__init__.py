"""What every backend must do, as pytest tests. Subclass `Conformance`, and name the backend.

The tests run real sweeps of a tiny model, without MLflow.
"""

import pickle
import subprocess
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import ClassVar

import numpy as np
import pytest

from infersweep import shipping
from infersweep.backend import PLAIN, find_backend
from infersweep.base.progress import Progress
from infersweep.bench.scopes import SCOPES
from infersweep.compose.manifests import choices, compose
from infersweep.plan.expansion import plan
from infersweep.plan.jobs import Job
from infersweep.plan.refusals import plan_build
from infersweep.results.records import Result, read_result
from infersweep.run.runner import claim_for, run
from infersweep.steps import package_of
from infersweep.workers.pool import Workers
from infersweep_conformance.models import checkpoint_source, onnx_source

_SETTINGS = {
    "optimization": choices("optimization"),
    "quantization": choices("quantization"),
    "precision": ["fp32", "fp16", "bf16"],
}
_SERVICE = "infersweep_conformance.service"
_LIGHT = """
import sys
from importlib.metadata import packages_distributions
from infersweep.backend import find_backend
backend, owners = find_backend(sys.argv[1]), packages_distributions()
print(*(name for name in sys.modules if set(owners.get(name, ())) & set(backend.libraries)))
"""
_SHIPPED = """
import sys
sys.modules.update(dict.fromkeys(["infersweep", sys.argv[1]]))
import numpy as np, run
predict, inputs = run.load(), dict(np.load("inputs.npz"))
first = predict(inputs)
kept = {name: array.copy() for name, array in first.items()}
predict({name: array * 0 + 1 for name, array in inputs.items()})
np.testing.assert_equal(first, kept, "a later call wrote over the outputs")
np.testing.assert_equal(inputs, dict(np.load("inputs.npz")), "it wrote over its inputs")
np.testing.assert_equal(predict(inputs), kept, "the same inputs gave other outputs")
np.testing.assert_raises(Exception, predict, {name: a[0] for name, a in inputs.items()})
"""


class Harness:
    """Sweeps one backend over the kind of source, and in the scope, that it takes."""

    def __init__(self, name: str, folder: Path, workers: Workers, seed: int = 0) -> None:
        self.backend, self.folder, self.workers = find_backend(name), folder, workers
        make = onnx_source if "onnx" in self.backend.offers("source") else checkpoint_source
        source, self.sample = make(folder, seed)
        self.scope = self.backend.offers("measure.scope")[0]
        timing = "measure.iterations=4", "measure.rounds=2", f"measure.scope={self.scope}"
        self.overrides = [*source, *timing, f"backend={name}", f"cache_dir='{folder}/cache'"]

    def plan(self, *overrides: str) -> list[Job]:
        return plan(compose([*self.overrides, *overrides], Path(mkdtemp(dir=self.folder))))

    def sweep(self, *overrides: str) -> dict[Path, Result]:
        """The requested jobs, by folder."""
        jobs = self.plan(*overrides)
        run(jobs, self.workers, Progress(), claim_for(jobs))
        results = {job.folder: read_result(job.folder) for job in jobs}
        return {folder: result for folder, result in results.items() if result and result.requested}

    @cached_property
    def export(self) -> Path:
        if not SCOPES[self.scope].serves:
            pytest.skip("it serves no model")
        (folder,) = self.sweep()
        shipping.export(folder, export := self.folder / "export")
        return export

    def run_script(self, folder: Path, *words: str | Path) -> None:
        """In a process of its own, beside `inputs.npz`."""
        np.savez(folder / "inputs.npz", allow_pickle=False, **self.sample)
        done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


class Conformance:
    backend: ClassVar[str]
    """Its name, as in `backend=NAME`."""

    @pytest.fixture(scope="class")
    @classmethod
    def harness(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Harness]:
        with Workers() as workers:
            yield Harness(cls.backend, tmp_path_factory.mktemp(cls.backend), workers)

    def test_finding_it_imports_none_of_its_libraries(self) -> None:
        assert not subprocess.check_output([sys.executable, "-c", _LIGHT, self.backend]).split()

    def test_the_same_manifest_plans_the_same_steps(self, harness: Harness) -> None:
        """Else the cache would never serve it."""
        first, again = (plan_build(harness.plan()[-1].request) for _ in range(2))
        assert first.digest == again.digest
        assert pickle.loads(pickle.dumps(first)).digest == first.digest

    def test_it_is_right_and_timed_at_each_gear(self, harness: Harness) -> None:
        results = harness.sweep("dynamic_dims=[1,3]").values()
        assert [(result.status, result.reason) for result in results] == [("ok", "")] * 2, results
        for result in results:
            assert min(result.metrics.speedup, result.metrics.model_size_mb) > 0

    @pytest.mark.parametrize("key", _SETTINGS)
    def test_a_setting_is_honoured_or_refused_with_a_reason(
        self, harness: Harness, key: str
    ) -> None:
        plain = plan_build(harness.plan()[-1].request).digest
        offered = [value for value in harness.backend.offers(key) if value not in PLAIN[key]]
        others = [value for value in _SETTINGS[key] if value not in harness.backend.offers(key)]
        for result in harness.sweep(f"{key}={','.join(offered + others[:1])}").values():
            value = getattr(result.variant, key)
            if result.status == "unsupported":
                assert result.reason
                continue
            assert (result.status, value in offered) == ("ok", True), result.reason
            assert result.metrics.output_cosine > 0.95, value
            if result.lossy:
                own = plan_build(harness.plan(f"{key}={value}")[-1].request)
                assert own.digest != plain, f"{key}={value} builds the plain model"

    def test_it_runs_on_each_device_or_records_no_latency(self, harness: Harness) -> None:
        for result in harness.sweep(
            f"device={','.join(harness.backend.offers('device'))}"
        ).values():
            assert result.status in ("ok", "unsupported"), result.reason
            assert (result.metrics.latency_p50_ms > 0) == (result.status == "ok")

    def test_a_profile_names_operators_or_is_refused(self, harness: Harness) -> None:
        ((folder, result),) = harness.sweep("profile=true").items()
        assert result.status == ("ok" if harness.backend.profiler else "unsupported"), result.reason
        if harness.backend.profiler:
            assert len((folder / "profiling/operators.csv").read_text().splitlines()) > 1

    def test_its_export_runs_alone_and_keeps_calls_apart(self, harness: Harness) -> None:
        harness.run_script(harness.export, "-c", _SHIPPED, package_of(harness.backend.session))

    def test_threads_that_share_a_model_each_get_their_own_answer(self, harness: Harness) -> None:
        harness.run_script(harness.folder, "-m", _SERVICE, "threads", harness.export)

    def test_a_loaded_model_outlives_its_folder_and_a_reload_gives_the_new_one(
        self, harness: Harness, tmp_path: Path
    ) -> None:
        first = harness.export
        second = Harness(self.backend, tmp_path, harness.workers, seed=1).export
        harness.run_script(tmp_path, "-m", _SERVICE, "reload", first, second)
