import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tiny_models
from infersweep.base.progress import Progress
from infersweep.compose.manifests import compose
from infersweep.plan.expansion import plan
from infersweep.report.finish import finish
from infersweep.run.runner import claim_for, run
from infersweep.workers.pool import QUIET_LIBRARIES, Workers

# The test backend is found as any plugin is: by the entry point beside it.
PLUGIN = str(Path(__file__).parent / "plugin")
sys.path.insert(0, PLUGIN)
os.environ.update(QUIET_LIBRARIES)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PLUGIN, os.environ.get("PYTHONPATH")]))
os.environ.pop("MLFLOW_TRACKING_URI", None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def workers():
    with Workers() as shared:
        yield shared


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of tiny checkpoints and ONNX files."""
    return tiny_models.make_all(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def sweep(workers, cache_dir, tmp_path):
    """Runs and finishes a sweep without MLflow. Gives the results by job name."""

    def run_sweep(*overrides, folder="out", quick=True):
        timing = ["measure.iterations=4", "measure.rounds=2", "measure.warmup=1"] if quick else []
        manifests = compose([f"cache_dir={cache_dir}", *timing, *overrides], tmp_path / folder)
        jobs = plan(manifests)
        with Progress() as progress:
            run(jobs, workers, progress, claim_for(jobs))
        run_sweep.verdicts = finish(tmp_path / folder)
        return {result.job: result for v in run_sweep.verdicts for result in v.results}

    return run_sweep


@pytest.fixture
def data():
    if not (folder := os.environ.get("INFERSWEEP_TEST_DATA")):
        pytest.skip("INFERSWEEP_TEST_DATA is not set")
    return Path(folder)
