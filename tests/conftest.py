import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from infersweep.base import turns
from infersweep.base.progress import Progress
from infersweep.compose.manifests import compose
from infersweep.plan.expansion import plan
from infersweep.report.finish import finish
from infersweep.results.records import claimed, write_result
from infersweep.run.runner import claim_for, run
from infersweep.workers.pool import QUIET_LIBRARIES, Workers
from support import tiny_models
from support.commands import COMMAND

# The test backend is found as any plugin is: by the entry point beside it.
TESTS = str(Path(__file__).parent)
PLUGIN = f"{TESTS}/support/plugin"
sys.path.insert(0, PLUGIN)
os.environ.update(QUIET_LIBRARIES)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [PLUGIN, TESTS, os.environ.get("PYTHONPATH")])
)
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
def brought(tmp_path_factory, models):
    """A folder with an adapter, a .pt2, a detector and more, each with its library's answers."""
    folder = tmp_path_factory.mktemp("brought")
    subprocess.run([sys.executable, "-m", "support.brought", folder, models], check=True)
    return folder


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def sweep(workers, cache_dir, tmp_path, monkeypatch):
    """Runs and finishes a sweep without MLflow. Gives the results by job name."""
    monkeypatch.setattr(turns, "_SHARED", cache_dir)  # tests need not wait for each other's timing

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


@pytest.fixture(scope="session")
def manifests():
    """Composes overrides into manifests."""
    return lambda *overrides: compose(overrides, Path("/out"))


@pytest.fixture(scope="session")
def command():
    """Runs the infersweep command in a folder, and gives the finished process."""

    def run_command(folder, *arguments, **environment):
        words, env = [*COMMAND, *arguments], os.environ | environment
        return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)

    return run_command


@pytest.fixture(scope="session")
def logged():
    """Gives an MLflow experiment's runs, the parents first."""
    from mlflow import MlflowClient  # slow, and most tests do without

    def runs_of(store, name):
        client = MlflowClient(store)
        runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
        return sorted(runs, key=lambda run: "mlflow.parentRunId" in run.data.tags)

    return runs_of


@pytest.fixture
def is_running():
    def check(pid):
        stat = Path(f"/proc/{pid}/stat")
        return stat.exists() and stat.read_text().split()[2] != "Z"

    return check


@pytest.fixture
def saved():
    """Writes results as a sweep's folder."""

    def save(folder, *results):
        with claimed(folder, {one.job: one.job for one in results}):
            for one in results:
                (folder / one.job / "benchmark").mkdir(parents=True)
                write_result(folder / one.job, one)
                samples = {"rounds_s": [[ms / 1e3] for ms in one.round_medians_ms]}
                (folder / one.job / "benchmark/samples.json").write_text(json.dumps(samples))
        return str(folder)

    return save
