"""An artifact with its pipeline, ready to answer from Python or the command line."""

import argparse
import json
import os
import pkgutil
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from .host import hiding, import_torchvision, require_cpu, usable_cpus
from .loading import EXPORTED_CLASS, EXPORTED_MODULE, load_session
from .pipeline import Pipeline, Setup
from .remote import RemoteSession
from .tensors import Arrays, RefusedError, Session, feed_for, format_shape, read_arrays

DESCRIPTION = "pipeline.json"
PIPELINE_FORMAT = 2
OTHER_PYTHON = "INFERSWEEP_PYTHON"


class Predictor:
    """Thread-safe. It reads its files when created, so their folder may change afterwards."""

    def __init__(
        self, session: str, artifact: Path, described_in: Path, hide_torch: bool = False
    ) -> None:
        """`session` is the `module:Class` that loads the artifact.

        `hide_torch` saves importing torch, but Transformers then ignores torch in this process.
        """
        self._description = about = json.loads((described_in / DESCRIPTION).read_bytes())
        if about["format_version"] > PIPELINE_FORMAT:
            raise RefusedError(f"A newer infersweep wrote {described_in}. Upgrade to read it.")
        require_cpu(about["cpu_needs"])
        self.session = self._open(session, artifact.absolute())
        self._guarded = _LockedSession(self.session)
        self._pipeline: Pipeline | None = None
        if not about["only_arrays"]:
            with hiding("torch") if hide_torch else nullcontext():
                if "transformers" in about["libraries"]:
                    import_torchvision()
                kind = pkgutil.resolve_name(f"{__package__}.{about['pipeline']}")
                self._pipeline = kind(described_in.absolute(), Setup(**about["setup"]))

    @property
    def roles(self) -> Sequence[str]:
        return tuple(self._description["setup"]["options"].get("prompts", ()))

    def _open(self, session: str, artifact: Path) -> Session:
        about = self._description
        threads, device = min(about["threads"], usable_cpus()), about.get("device", "cpu")
        if not about.get("python"):
            return load_session(session, artifact, threads, device)
        if not shutil.which(python := os.environ.get(OTHER_PYTHON) or about["python"]):
            raise RefusedError(
                f"This model runs in an interpreter of its own, and there is none at {python}. "
                f"Set {OTHER_PYTHON} to one that has {', '.join(about['runtime'])}."
            )
        return RemoteSession(python, session, artifact, threads, device)

    def __call__(self, value: Any, context: str | None = None, *, role: str = "") -> Any:
        """Answers for a text or an image. Named arrays, or an .npz of them, give named arrays.

        `context` is the text that a question is about, or the second text of a pair. To a model
        that reads texts a `str` is always a text, so give it an .npz as a `Path`. An embedder's
        `role` is `query` or `document`, and chooses the text's prompt.
        """
        is_text = isinstance(value, str) and self._pipeline and self._pipeline.reads_texts
        if isinstance(value, str | Path) and not is_text and str(value).endswith(".npz"):
            value = read_arrays(Path(value))
        if isinstance(value, Mapping):
            return self._guarded.run(feed_for(self.session.inputs, value))
        return self.answer(value, context, role=role)

    def answer(self, value: Any, context: str | None = None, *, role: str = "") -> Any:
        """Answers for a text or an image. A text is never read as the name of an .npz file."""
        if not (pipeline := self._pipeline):
            inputs = ", ".join(self.session.inputs)
            raise RefusedError(f"{self._description['only_arrays']} Give an .npz file of {inputs}.")
        example = pipeline.example(value, context)
        example = pipeline.with_role(example, role) if role else example
        (prediction,) = pipeline.predict(self._guarded, [example])
        if prediction.truncated:
            limit = pipeline.setup.shape[1]
            warnings.warn(f"The text was cut to fit {limit} tokens.", stacklevel=2)
        return pipeline.present(prediction)


def load_export(folder: Path, hide_torch: bool = False) -> Predictor:
    """Opens an export with its own copy of the backend's session."""
    code = folder.absolute() / "serving"
    session = f"{code / EXPORTED_MODULE}:{(code / EXPORTED_CLASS).read_text(encoding='utf-8')}"
    return Predictor(session, folder, folder, hide_torch)


class _LockedSession:
    """Serialises calls, since most runtimes keep a call's inputs and outputs in the session."""

    def __init__(self, session: Session) -> None:
        self._session, self.inputs = session, session.inputs
        self._lock = nullcontext() if getattr(session, "thread_safe", False) else threading.Lock()

    def run(self, inputs: Arrays) -> Arrays:
        with self._lock:
            return self._session.run(inputs)


def _is_npz(value: str | Path) -> bool:
    """A text may end in .npz too, so a value with spaces counts only if that file exists."""
    return str(value).endswith(".npz") and (" " not in str(value) or os.path.exists(value))  # noqa: PTH110


def command(open_predictor: Callable[..., Predictor], name: str, words: Sequence[str]) -> int:
    """Prints the answer as JSON. Returns the exit status."""
    parser = argparse.ArgumentParser(name)
    parser.add_argument("input", help="a text, an image file or an .npz file")
    parser.add_argument("--context", help="the text that a question is about, or a second text")
    parser.add_argument("--role", choices=["query", "document"], help="the prompt to embed with")
    parser.add_argument("--output", type=Path, help="where the outputs for an .npz go")
    arguments = parser.parse_args(words)
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    try:
        if arguments.output and not _is_npz(arguments.input):
            raise RefusedError("--output goes with an .npz input. Other answers are printed.")
        if arguments.output and arguments.output.resolve() == Path(arguments.input).resolve():
            raise RefusedError("--output would overwrite the input. Name another file.")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        predictor, given = open_predictor(hide_torch=True), arguments.input
        with hiding("torch"):
            value = Path(given) if _is_npz(given) else given
            answer = predictor(value, arguments.context, role=arguments.role or "")
        if arguments.output:
            np.savez(arguments.output, **answer)
    except (RefusedError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(json.dumps(answer, ensure_ascii=False, indent=2, default=_summary))
    return 0


def _summary(array: Any) -> Any:
    values = np.array2string(array.reshape(-1), threshold=10, precision=4, max_line_width=999)
    return f"{array.dtype} {format_shape(array.shape)}: {values}"
