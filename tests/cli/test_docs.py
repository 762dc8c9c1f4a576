"""The docs say what the code does."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from infersweep.backend import PLAIN, installed_backends
from infersweep.manifest import Manifest, keys_of

CHECKOUT = Path(__file__).parents[2]
DOCS = CHECKOUT / "docs"
BRIEFLY = "measure.iterations=2 measure.rounds=2 measure.warmup=0"


def test_the_reference_is_current_and_has_every_key():
    page = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert page == runpy.run_path(DOCS / "reference.py")["page"](), "python docs/reference.py"
    for key in keys_of(Manifest):
        assert re.search(rf"\| `{key.removesuffix('.name')}[`.]", page), key


def test_each_backends_row_has_what_it_supports():
    rows = dict(
        re.findall(r"^\| `(\w+)` (\|.*)", (DOCS / "backends.md").read_text(), re.MULTILINE)[::-1]
    )
    ours = {n: b for n, b in installed_backends().items() if b.__module__.startswith("infersweep_")}
    for name, backend in ours.items():
        keys = "device", "optimization", "quantization", "precision"
        offered = {
            value for key in keys for value in backend.offers(key) if value not in PLAIN[key]
        }
        assert set(re.findall(r"`(\w+)`", rows[name].split("|", 3)[3])) == offered, name


def test_the_guide_shows_the_example_as_it_is():
    guide = (DOCS / "plugins.md").read_text()
    files = list(CHECKOUT.glob("examples/*/infersweep_*/*.py"))
    assert [file.read_text() in guide for file in files] == [True] * 3
    assert sum(len(file.read_text().splitlines()) for file in files) < 80


def test_every_link_leads_somewhere():
    for page in (CHECKOUT / "README.md", *DOCS.glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            slugs = [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]
            assert anchor in slugs, (page.name, anchor)


@pytest.mark.real
def test_the_readmes_commands_run(tmp_path, models, cache_dir):
    shutil.copy(models / "dense.onnx", tmp_path / "net.onnx")
    shutil.copytree(models / "classifier", tmp_path / "my_model")
    (tmp_path / "dev.tsv").write_text("text\ngood film\nvery bad plot\nnot dull\n")
    (tmp_path / "train.tsv").write_text("text\nfine plot\nthe film was bad\nvery good\n")
    places = f"output_dir={tmp_path}/demo mlflow.tracking_uri=sqlite:///{tmp_path}/mlflow.db"
    environment = os.environ | {
        "ARGS": f"{places} cache_dir={cache_dir} {BRIEFLY} dataset.limit=20",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(tmp_path),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        "PYTHONPATH": "",  # no faulty backends among the contenders
        "MAKEFLAGS": "",
    }
    blocks = re.findall(r"```sh\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)
    commands = [line for line in "".join(blocks).splitlines() if not line.startswith("make test")]
    assert len(commands) >= 5
    for command in commands:
        folder = CHECKOUT if command.startswith("make") else tmp_path
        command = command.replace(" experiment=", f" {BRIEFLY} experiment=")
        subprocess.run(command, shell=True, cwd=folder, env=environment, check=True)
