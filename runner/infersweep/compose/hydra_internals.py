"""Every use of Hydra's private API. Hydra is pinned to one minor version because of this file.

Hydra's public API runs one job at a time, and infersweep must see a whole sweep to plan it.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from hydra import initialize_config_dir
from hydra._internal.callbacks import Callbacks
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf


@contextmanager
def multirun_config(folder: Path, overrides: list[str]) -> Iterator[DictConfig]:
    """Composes in a Hydra of our own, since the caller may be a Hydra application itself."""
    state: Any = GlobalHydra.instance()
    callers, state.hydra = state.hydra, None
    try:
        with initialize_config_dir(str(folder), version_base="1.3"):
            yield state.hydra.compose_config("config", overrides, RunMode.MULTIRUN)
    finally:
        GlobalHydra.instance().hydra = callers


def run_sweeper(config: DictConfig, task: Callable[..., object]) -> None:
    """Runs Hydra's multirun on the config of the enclosing `multirun_config`."""
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.task, resolve=False)
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    context.callbacks.on_multirun_start(config=config, config_name="config")
    create = Plugins.instance().instantiate_sweeper
    create(config=config, hydra_context=context, task_function=task).sweep(arguments=overrides)
    context.callbacks.on_multirun_end(config=config, config_name="config")


def new_launcher(config: DictConfig, task: Callable[[DictConfig], None]) -> Any:
    """Creates the configured launcher, with a stub loader, since Hydra's is not thread-safe."""
    own = copy.deepcopy(config)
    loader: Any = SimpleNamespace(load_sweep_config=lambda *_: copy.deepcopy(own))
    return Plugins.instance().instantiate_launcher(HydraContext(loader, Callbacks(own)), task, own)


def stored(group: str) -> dict[str, Any]:
    """A group's entries in the ConfigStore, by file name. Changing them changes the store."""
    return cast(dict[str, Any], ConfigStore.instance().repo.setdefault(group, {}))


class JobComposer:
    """Composes a sweep's jobs. Those that choose the same groups share the slow part."""

    def __init__(self, loader: Any, config: DictConfig) -> None:
        self._loader, self._compose = loader, partial(loader.load_sweep_config, config)
        self._with_groups = cache(self._compose_groups)
        self._parse = cache(OverridesParser.create(loader).parse_override)
        # A sweeper composes each job to validate it, which calling this object does anyway.
        loader.load_sweep_config = lambda master_config, sweep_overrides: config

    def __call__(self, overrides: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        """Gives Hydra's own settings, and the job's."""
        parsed = list(map(self._parse, overrides))
        values = [one for one in parsed if not self._is_group(one)]
        hydra, shared = self._with_groups(tuple(o.input_line for o in parsed if self._is_group(o)))
        self._loader._apply_overrides_to_config(values, config := copy.deepcopy(shared))
        return hydra, config

    def _is_group(self, override: Any) -> bool:
        is_named = self._loader.repository.group_exists(override.key_or_group)
        return is_named and not isinstance(override.value(), dict)

    def _compose_groups(self, groups: Sequence[str]) -> tuple[DictConfig, DictConfig]:
        whole = self._compose(list(groups))
        own = OmegaConf.masked_copy(whole, [key for key in whole if key != "hydra"])
        OmegaConf.set_struct(own, True)
        OmegaConf.copy_cache(whole, own)
        return whole.hydra, own
