"""A Hydra launcher that hands the whole sweep to infersweep, so that shared work is done once.

Every Hydra application in the environment imports this module, so it imports infersweep late.
"""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig


class WholeSweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        from infersweep.compose.hydra_internals import JobComposer

        self.config, self.task_function = config, task_function
        self.compose = JobComposer(hydra_context.config_loader, config)

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        hydras, configs = zip(*map(self.compose, job_overrides), strict=True)
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)  # sweepers write there
        pairs = zip_longest(configs, self.task_function(hydras[0], configs))
        return [JobReturn(cfg=c, status=JobStatus.COMPLETED, _return_value=v) for c, v in pairs]


ConfigStore.instance().store(
    group="hydra/launcher",
    name="infersweep",
    node={"_target_": f"{__name__}.{WholeSweepLauncher.__name__}"},
    provider="infersweep",
)
