"""Runs a function through the Hydra launcher that the user chose."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hydra._internal.callbacks import Callbacks
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from infersweep.compose import own_hydra

_RAY_DEFAULTS: dict[str, dict[str, object]] = {
    "init": {
        # Never start Ray: a new node asks cloud metadata addresses, and reports usage.
        "address": "auto",
        "object_store_memory": None,  # the launcher's own default is refused by a running cluster
        "log_to_driver": False,
        "logging_level": "error",
    },
    "remote": {"scheduling_strategy": "SPREAD"},  # else jobs queue on one node while others idle
}


def launch(
    asked: DictConfig, task: Callable[[DictConfig], None], tickets: Sequence[str], logs: Path
) -> None:
    """Calls `task` with each as `ticket`. The launcher never sees the user's overrides."""
    overrides = ["hydra.sweep.subdir=.", "hydra.output_subdir=null", "hydra.job.name=infersweep"]
    with own_hydra() as hydra:
        config = hydra.compose_config("config", overrides, RunMode.MULTIRUN)
        escaped = str(logs).replace("\\", "\\\\").replace("'", "\\'")
        with flag_override(config.hydra, ["readonly", "struct"], False):
            config.hydra.sweep.dir, config.hydra.launcher = (
                str(logs),
                _with_defaults(asked.launcher),
            )
            config.hydra.overrides.hydra.append(f"hydra.sweep.dir='{escaped}'")
            for name, value in asked.job.env_set.items():
                config.hydra.overrides.hydra.append(f"+hydra.job.env_set.{name}='{value}'")
        context = HydraContext(config_loader=hydra.config_loader, callbacks=Callbacks(config))
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        # Launchers pickle Hydra's store to disk, and a user's manifest may hold a password.
        experiments = ConfigStore.instance().repo.pop("experiment")
        try:
            for ended in launcher.launch([[f"+ticket={ticket}"] for ticket in tickets], 0):
                _ = ended.return_value  # raises what the task raised
        except SystemExit:  # Ray's answer to SIGTERM
            raise KeyboardInterrupt from None
        finally:
            ConfigStore.instance().repo["experiment"] = experiments


def _with_defaults(launcher: DictConfig) -> object:
    settings = OmegaConf.to_container(launcher)
    assert isinstance(settings, dict)
    for part, defaults in _RAY_DEFAULTS.items() if "ray" in settings else ():
        given = {key: value for key, value in settings["ray"][part].items() if value is not None}
        settings["ray"][part] = defaults | given
    return settings
