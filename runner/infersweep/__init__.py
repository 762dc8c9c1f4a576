"""Find the way of running your model that is fastest on your machine and still right."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas

__all__ = ["sweep"]


def sweep(overrides: Sequence[str]) -> "pandas.DataFrame":
    """Runs what `infersweep OVERRIDES` runs, and gives the rows of results.csv.

    The frame's `attrs` hold the sweep's `output_dir` and its `advice`.
    """
    import pandas

    from infersweep.sweeping import run_sweep
    from infersweep.table import rows

    outcome = run_sweep(overrides)
    if outcome.interrupted:
        raise KeyboardInterrupt
    frame = pandas.DataFrame(rows([r for verdict in outcome.verdicts for r in verdict.results]))
    frame.attrs = {"output_dir": outcome.folder, "advice": [v.advice for v in outcome.verdicts]}
    return frame
