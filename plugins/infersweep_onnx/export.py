"""Exports a checkpoint with Optimum."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from optimum.exporters.onnx import main_export

from infersweep.backend import Source
from infersweep_onnx import MODEL
from infersweep_onnx.files import save


def export(out: Path, *, source: Source) -> None:
    with TemporaryDirectory(dir=out) as scratch:
        main_export(
            str(source.path),
            scratch,
            task=source.task,
            framework="pt",
            library_name="transformers",
            dtype="fp32",
            trust_remote_code=source.trusted,
            do_validation=False,  # every job is checked against the source, at its own shape
            no_post_process=True,
        )
        exported = Path(scratch, MODEL)
        if any(Path(scratch).glob("*data")):
            save(onnx.load(exported), out)
        else:
            exported.rename(out / MODEL)
