"""Exports a checkpoint with Optimum. It runs in Optimum's environment, without infersweep."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from optimum.exporters.onnx import main_export

_MODEL = "model.onnx"


def export(out: str, model: str, task: str, trusted: bool) -> None:
    with TemporaryDirectory(dir=out) as scratch:
        try:
            main_export(
                model,
                scratch,
                task=task,
                framework="pt",
                library_name="transformers",
                dtype="fp32",
                trust_remote_code=trusted,
                do_validation=False,  # every job is checked against the source, at its own shape
                no_post_process=True,
            )
        except (KeyError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise NotImplementedError(
                f"Optimum cannot export it ({cause}). Use exporter=torch."
            ) from None
        exported, target = Path(scratch, _MODEL), Path(out, _MODEL)
        if any(Path(scratch).glob("*data")):
            onnx.save(
                onnx.load(exported), target, save_as_external_data=True, location=f"{_MODEL}.data"
            )
        else:
            exported.rename(target)
