"""A Hydra launcher that hands the whole sweep to infersweep, so that shared work is done once.

Every Hydra application in the environment imports this module, so it imports only Hydra.
"""

import copy
from collections.abc import Sequence
from functools import cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf


class WholeSweepLauncher(Launcher):
    def setup(self, *, hydra_context: HydraContext, task_function: Any, config: DictConfig) -> None:
        loader: Any = hydra_context.config_loader
        self.loader = loader
        self.config, self.task_function = config, task_function
        self.compose_groups = cache(partial(self._compose_groups, self.loader.load_sweep_config))
        self.parse = cache(OverridesParser.create(self.loader).parse_override)
        # A sweeper composes each job to validate it, which `launch` does anyway.
        loader.load_sweep_config = lambda master_config, sweep_overrides: config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        hydras, configs = zip(*map(self._compose, job_overrides), strict=True)
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)  # sweepers write there
        pairs = zip_longest(configs, self.task_function(hydras[0], configs))
        return [JobReturn(cfg=c, status=JobStatus.COMPLETED, _return_value=v) for c, v in pairs]

    def _compose(self, overrides: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        """Hydra sets values last, so jobs with the same groups share the slow part."""
        parsed = list(map(self.parse, overrides))
        values = [one for one in parsed if not self._is_group(one)]
        hydra, shared = self.compose_groups(
            tuple(o.input_line for o in parsed if self._is_group(o))
        )
        self.loader._apply_overrides_to_config(values, config := copy.deepcopy(shared))
        return hydra, config

    def _is_group(self, override: Any) -> bool:
        is_named = self.loader.repository.group_exists(override.key_or_group)
        return is_named and not isinstance(override.value(), dict)

    def _compose_groups(self, compose: Any, groups: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        whole = compose(self.config, list(groups))
        own = OmegaConf.masked_copy(whole, [key for key in whole if key != "hydra"])
        OmegaConf.set_struct(own, True)
        OmegaConf.copy_cache(whole, own)
        return whole.hydra, own


ConfigStore.instance().store(
    group="hydra/launcher",
    name="infersweep",
    node={"_target_": f"{__name__}.{WholeSweepLauncher.__name__}"},
    provider="infersweep",
)
