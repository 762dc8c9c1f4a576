"""Find the way of running your model that is fastest on your machine and still right."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from infersweep.errors import InputError

if TYPE_CHECKING:  # each function imports what it needs, which keeps the command quick
    import pandas

    from infersweep.cli.inspection import Inspection
    from infersweep.serving.predictor import Predictor

__all__ = ["InputError", "inspect", "load", "sweep"]


def sweep(
    overrides: Sequence[str] = (), model: object = None, inputs: object = None
) -> "pandas.DataFrame":
    """Runs what `infersweep OVERRIDES` runs, and gives the rows of results.csv.

    `model` is a torch.nn.Module to sweep in place of model.source, and `inputs` its example: a
    tensor, a tuple of arguments, or a dict of them by name.
    The frame's `attrs` hold the sweep's `output_dir`, its `advice` and its `mlflow_models`.
    """
    import warnings

    import pandas

    from infersweep.cli.sweeping import run_sweep
    from infersweep.report.table import rows

    if isinstance(overrides, str):
        raise InputError("Give a list of overrides, as in sweep(['model=minilm', 'backend=tvm']).")
    words = [word for word in overrides if word not in ("-m", "--multirun")]
    if model is None and inputs is None:
        outcome = run_sweep(words)
    else:
        from infersweep.cli.modules import naming

        with naming(model, inputs, words) as own:
            outcome = run_sweep([*own, *words])
    if outcome.interrupted:
        raise KeyboardInterrupt
    if outcome.tracking_error:
        warnings.warn(f"MLflow failed: {outcome.tracking_error}", stacklevel=2)
    frame = pandas.DataFrame(rows([r for verdict in outcome.verdicts for r in verdict.results]))
    frame.attrs = {"output_dir": outcome.folder, "advice": [v.advice for v in outcome.verdicts]}
    frame.attrs["mlflow_models"] = list(outcome.models)
    return frame


def inspect(model: str | os.PathLike[str]) -> "Inspection":
    """The inputs, outputs, size and operators of a Hub model, a checkpoint or an ONNX file."""
    from infersweep.cli import inspection

    return inspection.inspect(os.fspath(model))


def load(job_dir: str | os.PathLike[str]) -> "Predictor":
    """A job's model, a sweep's winner or an export, as a function from input to answer."""
    from infersweep import shipping

    return shipping.load(Path(job_dir))
