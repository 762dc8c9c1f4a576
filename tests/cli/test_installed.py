"""The base install, as pip makes it from a wheel, used from a folder outside the checkout."""

import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pandas
import pytest

pytestmark = pytest.mark.real
CHECKOUT = Path(__file__).parents[2]
EXAMPLE = CHECKOUT / "examples/infersweep-opencv"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", CHECKOUT, "-o", folder], check=True)
    (wheel,) = folder.glob("*.whl")  # built from the sdist, which must hold everything too
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert all(name.startswith(("infersweep", "hydra_plugins")) for name in top_level)
    venv.create(folder / "venv", with_pip=True)
    install(folder / "venv", wheel)
    return folder / "venv"


def install(home, *what):
    command = [
        home / "bin/pip",
        "install",
        "--quiet",
        "--no-compile",
        "-c",
        CHECKOUT / "constraints.txt",
        *what,
    ]
    subprocess.run(command, check=True)


@pytest.fixture
def run(home, tmp_path):
    def installed(program, *words):
        bare = {"PYTHONPATH": "", "XDG_DATA_HOME": tmp_path, "XDG_CACHE_HOME": tmp_path}
        bare["HF_HOME"] = os.environ.get("HF_HOME", Path.home() / ".cache/huggingface")
        command, env = [home / "bin" / program, *words], os.environ | bare
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return installed


@pytest.fixture
def dense(models):
    source = f"model.source={models}/dense.onnx", "input_shape=4x32"
    return *source, "measure.seconds=0.2", "output_dir=out"


def test_an_onnx_file_sweeps_and_each_missing_part_names_its_extra(run, dense, tmp_path):
    done = run("infersweep", *dense, "backend=onnxruntime,tvm,openvino,mindspore_lite")
    assert done.returncode == 0, done.stderr
    table = pandas.read_csv(tmp_path / "out/results.csv", index_col="job")
    assert table.recommended["onnxruntime"]
    assert "infersweep[tvm]" in table.reason["tvm"]
    assert "infersweep[openvino]" in table.reason["openvino"]
    assert "make mindspore-env" in table.reason["mindspore_lite"]
    for extra, words in {
        "pytorch": ["experiment=demo"],  # which also finds the wheel's manifests and data
        "ray": [*dense, "hydra/launcher=ray"],
        "slurm": [*dense, "hydra/launcher=submitit_slurm"],
        "optuna": ["experiment=optuna"],
    }.items():
        done = run("infersweep", *words)
        assert (done.returncode, f"infersweep[{extra}]" in done.stderr) == (2, True), done.stderr


def test_the_example_plugin_joins_a_sweep_and_conforms(home, run, dense, tmp_path):
    install(home, EXAMPLE, "pytest")
    assert "opencv, openvino" in run("infersweep", "--help").stdout
    assert run("infersweep", *dense, "backend=opencv").returncode == 0
    table = pandas.read_csv(tmp_path / "out/results.csv", index_col="job")
    assert table.meets_goal["opencv"]
    assert table.recommended["opencv"] == (table.speedup["opencv"] > 1)
    done = run(
        "pytest", "-p", "no:cacheprovider", "-c", os.devnull, EXAMPLE / "test_conformance.py"
    )
    assert done.returncode == 0, done.stdout
