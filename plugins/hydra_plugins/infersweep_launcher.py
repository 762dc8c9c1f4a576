"""A Hydra launcher that hands the whole sweep to infersweep, so that shared work is done once.

Every Hydra application in the environment imports this module, so it imports only Hydra.
"""

from collections.abc import Sequence
from functools import cache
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
        loader: Any = hydra_context.config_loader
        compose = loader.load_sweep_config
        # A sweeper composes each job to validate it. Remembering that halves the time to plan.
        self.composed = cache(lambda overrides: compose(config, list(overrides)))
        loader.load_sweep_config = lambda master_config, sweep_overrides: self.composed(
            tuple(sweep_overrides)
        )
        self.task_function = task_function
        self.config = config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        configs = [self.composed(tuple(job)) for job in job_overrides]
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)  # sweepers write there
        pairs = zip_longest(configs, self.task_function(*configs))
        return [JobReturn(cfg=c, status=JobStatus.COMPLETED, _return_value=v) for c, v in pairs]


ConfigStore.instance().store(
    group="hydra/launcher",
    name="infersweep",
    node={"_target_": f"{__name__}.{WholeSweepLauncher.__name__}"},
    provider="infersweep",
)
