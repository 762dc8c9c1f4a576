"""What runs in MindSpore Lite's interpreter, which may be Python 3.7."""

import json
import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from types import SimpleNamespace
from typing import Any, Dict, Iterator, List, Optional

os.environ.setdefault("GLOG_v", "3")  # errors only; it warns about every dynamic shape

import mindspore_lite as lite
import numpy as np

Arrays = Dict[str, Any]
_NO_ASCEND = "This needs an Ascend device and its CANN libraries."


def convert(
    out: str, model: str, config: Optional[str], shapes: Optional[Dict[str, List[int]]]
) -> None:
    about = json.loads(Path(model, "model.json").read_bytes())
    converter, config_file = lite.Converter(), Path(out, "config.ini")
    converter.save_type = lite.ModelType.MINDIR
    if config:
        converter.optimize = "ascend_oriented"
        config_file.write_text(config, encoding="utf-8")
    if shapes:
        converter.input_shape = {name: shapes[name] for name in about["inputs"]}
    # AOE leaves gigabytes in the working folder.
    with TemporaryDirectory(dir=out) as scratch, _native_errors("convert the model"):
        os.chdir(scratch)
        files = f"{model}/model.onnx", f"{out}/model"
        converter.convert(lite.FmkType.ONNX, *files, config_file=str(config_file) if config else "")
    for path in Path(out).rglob("*"):  # the converter makes its files owner-only
        path.chmod(Path(out).stat().st_mode & (0o777 if path.is_dir() else 0o666))
    shutil.copy(Path(model, "model.json"), out)


class MindSporeSession:
    def __init__(self, folder: Path, threads: int, device: str = "cpu") -> None:
        about = json.loads((folder / "model.json").read_bytes())
        self._outputs = about["outputs"]
        self.inputs = {
            name: SimpleNamespace(dtype=dtype, dims=None) for name, dtype in about["inputs"].items()
        }
        gears = json.loads((folder / "gears.json").read_bytes())
        self._gears = [[tuple(gear[name]) for name in self.inputs] for gear in gears]
        context = lite.Context()
        context.target, context.cpu.thread_num = [device], threads
        self._model = lite.Model()
        (file,) = folder.glob("*.mindir")  # a large model is named model_graph.mindir
        with _native_errors("load the model"):
            self._model.build_from_file(str(file), lite.ModelType.MINDIR, context)
        self._resize(self._gears[0])

    def run(self, inputs: Arrays) -> Arrays:
        shapes = [inputs[name].shape for name in self.inputs]
        if shapes != self._shapes:
            self._resize(shapes)
        for name, (tensor, dtype) in zip(self.inputs, self._tensors):
            array = inputs[name].astype(dtype, copy=False)  # the converter made int64 into int32
            if array is not inputs[name] and dtype == "int32" and (array != inputs[name]).any():
                raise NotImplementedError(f"{name} holds a number that does not fit 32 bits.")
            tensor.set_data_from_numpy(array)
        outputs = self._model.predict([tensor for tensor, _ in self._tensors])
        # The outputs are copied, because the next call overwrites their buffers.
        return {name: np.array(t.get_data_to_numpy()) for name, t in zip(self._outputs, outputs)}

    def _resize(self, shapes: List[Any]) -> None:
        if shapes not in self._gears:
            served = ", ".join("x".join(map(str, gear[0])) for gear in self._gears)
            raise NotImplementedError(
                f"This artifact serves {served}, not {'x'.join(map(str, shapes[0]))}. Build it "
                "with that size in input_shape or dynamic_dims."
            )
        tensors, sizes = self._model.get_inputs(), [list(shape) for shape in shapes]
        if [tensor.shape for tensor in tensors] != sizes:
            with _native_errors("take that shape"):
                self._model.resize(tensors, sizes)
        self._shapes = shapes
        self._tensors = [(t, t.dtype.name.lower()) for t in self._model.get_inputs()]


@contextmanager
def _native_errors(action: str) -> Iterator[None]:
    """Raises the first error on native stderr: the exception says only "Common error code"."""
    with TemporaryFile() as log:
        stderr, failure = os.dup(2), None
        os.dup2(log.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            failure = error
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        text = log.read().decode(errors="replace")
    sys.stderr.write(text)
    if failure:
        errors = re.findall(r"^\[ERROR\].*?\] \w+\] (.*)", text, re.MULTILINE)
        cause = re.sub(r"/\S*/", "", errors[0] if errors else str(failure)).strip(". ")
        advice = f" {_NO_ASCEND}" if re.search("ascend|acl", cause, re.IGNORECASE) else ""
        raise NotImplementedError(f"MindSpore Lite cannot {action}: {cause[:300]}.{advice}")
