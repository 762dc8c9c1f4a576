"""The script that another Python runs, to build, load, run and time a model on request.

It needs only Python 3.7 and NumPy. Each message is a line of JSON and then an .npz.
"""

import io
import json
import os
import sys
import traceback
from functools import partial
from importlib import import_module, util
from pathlib import Path
from types import ModuleType
from typing import IO, Any, Dict, Optional, Tuple

import numpy as np

Arrays = Dict[str, Any]
Message = Tuple[Dict[str, Any], Arrays]


def send(stream: IO[bytes], fields: Dict[str, Any], arrays: Optional[Arrays] = None) -> None:
    arrays, saved = arrays or {}, io.BytesIO()
    np.savez(saved, *(a.astype(str) if a.dtype == object else a for a in arrays.values()))
    header = {"fields": fields, "names": list(arrays), "bytes": saved.tell()}
    stream.write(json.dumps(header, default=os.fspath).encode() + b"\n")
    stream.write(saved.getbuffer())
    stream.flush()


def receive(stream: IO[bytes]) -> Message:
    line = stream.readline()
    if not line:
        raise EOFError
    header = json.loads(line)
    with np.load(io.BytesIO(stream.read(header["bytes"])), allow_pickle=False) as saved:
        return header["fields"], {name: saved[f"arr_{n}"] for n, name in enumerate(header["names"])}


class _Commands:
    def __init__(self, file: str, name: str) -> None:
        # Modules here may import infersweep.serving, which this interpreter has not installed.
        package = sys.modules["infersweep"] = ModuleType("infersweep")
        package.__path__ = [str(Path(__file__).resolve().parent.parent)]
        spec: Any = util.spec_from_file_location("infersweep.serving.session", file)
        module = sys.modules[spec.name] = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.entry, self.timing = getattr(module, name), import_module("infersweep.serving.timing")

    def build(self, _: Arrays, arguments: Dict[str, Any]) -> Message:
        self.entry(**arguments)
        return {}, {}

    def open(self, _: Arrays, folder: str, threads: int, keywords: Dict[str, Any]) -> Message:
        load = partial(self.entry, Path(folder), threads, **keywords)
        self.session = self.timing.MeteredSession(load)
        inputs = {name: [spec.dtype, spec.dims] for name, spec in self.session.inputs.items()}
        return {"inputs": inputs, "seconds": self.session.load_seconds}, {}

    def run(self, inputs: Arrays) -> Message:
        return {}, self.session.run(inputs)

    def time(self, inputs: Arrays, regimen: Any) -> Message:
        """The name of each input starts with the number of its call."""
        feeds: Dict[str, Arrays] = {}
        for key, array in inputs.items():
            number, _, name = key.partition(" ")
            feeds.setdefault(number, {})[name] = array
        samples, busy = self.session.time([*feeds.values()], self.timing.Regimen(*regimen))
        return {"busy": busy}, {"samples": np.array(samples)}

    def memory(self, _: Arrays) -> Message:
        return {"mb": self.session.added_memory_mb()}, {}


def _serve(file: str, name: str) -> None:
    sys.path.pop(0)  # drops this folder, whose modules could shadow a library's
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keeps what native libraries print out of the replies
    commands = None
    while requests.peek():
        fields, arrays = receive(requests)
        try:
            commands = commands or _Commands(file, name)
            reply = getattr(commands, fields.pop("command"))(arrays, **fields)
        except Exception as error:
            kind = type(error).__name__
            refused = kind in ("NotImplementedError", "RefusedError")
            if not refused:
                traceback.print_exc()
            reply = {"error": str(error) if refused else f"{kind}: {error}", "refused": refused}, {}
        send(replies, *reply)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
