"""The project as pip installs it, used from a folder outside the checkout."""

import csv
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.real
CHECKOUT = Path(__file__).parent.parent


def test_the_demo_runs_from_a_wheel(tmp_path, cache_dir):
    subprocess.run([sys.executable, "-m", "build", CHECKOUT, "-o", tmp_path], check=True)
    (wheel,) = tmp_path.glob("*.whl")  # built from the sdist, which must hold everything too
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert all(name.startswith(("infersweep", "hydra_plugins")) for name in top_level)

    venv.create(home := tmp_path / "venv", with_pip=True)
    subprocess.run([home / "bin/pip", "install", "--no-deps", wheel], check=True)
    # Borrows the dependencies. The editable install stays out: nested .pth files are not read.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    (empty := tmp_path / "empty").mkdir()
    command = [home / "bin/infersweep", "-m", "experiment=demo", f"cache_dir={cache_dir}"]
    subprocess.run([*command, "measure.seconds=0.5"], cwd=empty, check=True)
    (table,) = empty.glob("outputs/*/results.csv")
    with table.open() as file:
        assert {row["job"]: row["status"] for row in csv.DictReader(file)} == {
            "pytorch": "ok",
            "onnxruntime": "ok",
            "onnxruntime-dynamic_int8": "ok",
            "tvm": "ok",
            "pytorch-dynamic_int8": "ok",
            "tvm-dynamic_int8": "unsupported",
        }
