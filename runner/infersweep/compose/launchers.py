"""Runs functions through the Hydra launcher that the user chose, each in a launch of its own.

Given several jobs at once, a launcher stops at the first dead worker and loses track of the rest.
"""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from omegaconf import DictConfig, OmegaConf, flag_override

from infersweep.compose.hydra_internals import multirun_config, new_launcher, stored
from infersweep.compose.manifests import CONF
from infersweep.errors import InputError

_MOST_AT_ONCE = 256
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


class Launcher:
    def __init__(self, config: DictConfig) -> None:
        self._config, self._lock, settings = config, threading.Lock(), config.hydra.launcher
        is_local = any(word in settings._target_ for word in ("Local", "Basic", "Joblib"))
        self.at_once: int = 1 if is_local else settings.get("array_parallelism", _MOST_AT_ONCE)
        if "ray" in settings:
            try:
                # Connects, which only one thread may do. The sweep has not claimed its folder yet.
                OmegaConf.update(first := copy.deepcopy(config), "hydra.sweep.dir", gettempdir())
                new_launcher(first, print).launch([], 0)
            except ConnectionError:
                raise InputError(
                    "Found no Ray cluster. Start one, as with `ray start --head`, or name it in "
                    "RAY_ADDRESS."
                ) from None

    def run(self, task: Callable[[DictConfig], None]) -> None:
        """Runs `task` on a node and waits. Raises its error, or the launcher's if the node died."""
        with self._lock:
            launcher = new_launcher(self._config, task)
        _ = launcher.launch([[]], 0)[0].return_value


@contextmanager
def launcher_for(asked: DictConfig, logs: Path) -> Iterator[Launcher]:
    """`asked` is the `hydra` part of the sweep's config.

    Launchers pickle their config and Hydra's state to disk. So they get fresh ones, with none of
    the user's overrides or manifests, which may hold a password.
    """
    with flag_override(asked, "readonly", False):
        asked.sweep.dir, asked.job.name = str(logs), "infersweep"
    settings: Any = OmegaConf.to_container(asked.launcher, resolve=True)
    variables = dict(asked.job.env_set)
    if "ray" in settings:
        for part, defaults in _RAY_DEFAULTS.items():
            given = settings["ray"][part].items()
            settings["ray"][part] = defaults | {key: v for key, v in given if v is not None}
    else:  # its jobs inherit these
        variables = {name: v for name, v in variables.items() if name not in asked.job.env_copy}
    with multirun_config(CONF, ["hydra.sweep.subdir=.", "hydra.output_subdir=null"]) as config:
        with flag_override(config.hydra, ["readonly", "struct"], False):
            config.hydra.launcher, config.hydra.job.env_set = settings, variables
            config.hydra.sweep.dir = str(logs)
        experiments = stored("experiment").copy()
        stored("experiment").clear()
        try:
            yield Launcher(config)
        finally:
            stored("experiment").update(experiments)
    # Not after an interruption: a queued job would hold its node for a minute, waiting for it.
    for pickled in logs.rglob("*.pkl"):
        pickled.unlink(missing_ok=True)
