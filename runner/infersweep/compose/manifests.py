"""Composes overrides into manifests, through a Hydra multirun."""

import copy
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from infersweep.backend import backend_options, installed_backends, known_recipes
from infersweep.compose.hydra_internals import multirun_config, run_sweeper, stored
from infersweep.compose.overrides import checked
from infersweep.errors import InputError, suggest, without_secrets
from infersweep.manifest import MAX_JOBS, Manifest, unknown_key, validate

_PACKAGE = Path(__file__).parent.parent
# A wheel holds conf/ and experiments/ inside the package; an editable install, in the checkout.
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent.parent
CONF, EXPERIMENTS = _HOME / "conf", _HOME / "experiments"
GROUPS = ("experiment", "model", "backend", "optimization", "quantization")
_OUR_LAUNCHER = {"_target_": "hydra_plugins.infersweep_launcher.WholeSweepLauncher"}
_EXTRAS = {"sweeper/optuna": "optuna", "launcher/ray": "ray", "launcher/submitit": "slurm"}


def choices(group: str) -> list[str]:
    if group == "backend":
        return sorted(installed_backends())
    if group == "quantization":
        return sorted(known_recipes())
    folder = EXPERIMENTS if group == "experiment" else CONF / group
    return sorted(path.stem for path in folder.glob("*.yaml"))


@dataclass(frozen=True)
class Batch:
    manifests: list[Manifest]
    searched: Mapping[str, Sequence[str]]
    """The choices of each key that a sweeper such as Optuna's varies. A grid is one batch."""
    elsewhere: DictConfig | None
    """Hydra's own settings, if they name a launcher other than ours."""


def compose(overrides: Sequence[str], default_output: Path) -> list[Manifest]:
    """One manifest for each combination of a grid."""
    manifests: list[Manifest] = []

    def collect(batch: Batch) -> list[float]:
        manifests.extend(batch.manifests)
        return []

    launch(overrides, default_output, collect)
    return manifests


def launch(
    overrides: Sequence[str], default_output: Path, run: Callable[[Batch], Sequence[float]]
) -> None:
    """Calls `run` with each batch that Hydra's sweeper asks for. It returns each job's cost."""

    def task(asked: DictConfig, configs: Sequence[DictConfig]) -> Sequence[float]:
        swept = {key: value for key, value in given.items() if counts.get(key, 1) != 1}
        axes = {**(asked.sweeper.params or {}), **swept}
        is_grid = asked.sweeper._target_.endswith("BasicSweeper")
        searched = {} if is_grid else {str(k).lstrip("+"): _choices(k, v) for k, v in axes.items()}
        manifests = [_manifest(config, default_output) for config in configs]
        if asked.launcher == _OUR_LAUNCHER:
            for name in asked.job.env_set.keys() - set(asked.job.env_copy):
                raise InputError(
                    f"hydra.job.env_set is only for a cluster's launcher. Set {name} in the "
                    "environment that you run infersweep in."
                )
            return run(Batch(manifests, searched, None))
        whole = copy.deepcopy(configs[0])  # the launcher's settings may refer to the manifest's
        with open_dict(whole):
            whole.hydra = asked
        return run(Batch(manifests, searched, whole.hydra))

    _register_groups()
    arguments, counts = _checked(overrides)
    given = {key: value for key, _, value in (one.partition("=") for one in arguments)}
    # Hydra saves the raw overrides, passwords included, so its folder is not kept.
    with TemporaryDirectory() as scratch:
        arguments.append(f"hydra.sweep.dir={QuotedString(scratch, Quote.single).with_quotes()}")
        try:
            with multirun_config(CONF, arguments) as config:
                _require_few_jobs(config.hydra.sweeper, math.prod(counts.values()))
                with read_write(config.hydra):  # ours sees each batch first, to plan it as a whole
                    config.hydra.launcher = _OUR_LAUNCHER
                run_sweeper(config, task)
        except (HydraException, OmegaConfBaseException) as error:
            raise _explained(error) from None


def _require_few_jobs(sweeper: DictConfig, grid: int) -> None:
    jobs = grid if sweeper._target_.endswith("BasicSweeper") else sweeper.get("n_trials", 0)
    if jobs > MAX_JOBS:
        raise InputError(f"The sweep has {jobs:,} jobs, and the limit is {MAX_JOBS:,}. Split it.")


def _manifest(config: DictConfig, default_output: Path) -> Manifest:
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    values["output_dir"] = values.get("output_dir") or default_output
    return validate(Manifest, values)


def _register_groups() -> None:
    OmegaConf.register_new_resolver("shipped", lambda name: str(EXPERIMENTS / name), replace=True)
    # Every backend takes every option, so that one sweep can mix backends.
    options = dict.fromkeys(backend_options())
    for name in installed_backends():
        ConfigStore.instance().store(name, {"name": name, **options}, group="backend")
    for name in known_recipes():
        ConfigStore.instance().store(name, {"name": name}, group="quantization")
    for path in EXPERIMENTS.glob("*.yaml"):
        _register_experiment(path, path.stem)


def _register_experiment(path: Path, name: str, overridden: Collection[str] = ()) -> None:
    """Registers an experiment file. A key that names a group moves to its defaults list."""
    try:
        content = OmegaConf.to_container(OmegaConf.load(path))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read the manifest {path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"The manifest {path} must hold `key: value` lines.")
    defaults = content.setdefault("defaults", [])
    for group in GROUPS[1:]:  # `backend: tvm` means in a file what backend=tvm means in a command
        if isinstance(value := content.get(group), str):
            defaults.append({f"override /{group}": content.pop(group)})
        elif group == "model" and group in overridden:
            content.pop(group, None)
        elif group != "model" and isinstance(value, dict) and "name" in value:
            defaults.append({f"override /{group}": value.pop("name")})
    ConfigStore.instance().store(name, content, group="experiment", package="_global_")


def _checked(overrides: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """The overrides as Hydra needs them, and how many values each key takes."""
    arguments, counts = [], dict[str, int]()
    keys = {override.partition("=")[0] for override in overrides}
    if "model.source" in keys and "model.name" not in keys:
        arguments.append("model.name=null")  # a preset's name must not stick to another model
    for override in overrides:
        key, _, value = override.partition("=")
        if key.lstrip("+") == "experiment":
            name = _experiment(value, keys)
            node = stored("experiment").get(f"{name}.yaml")
            axes = node and OmegaConf.select(node.node, "hydra.sweeper.params")
            counts = {k: checked(f"{k}={v}")[1] for k, v in (axes or {}).items()} | counts
            arguments.append(f"experiment={name}")
        else:
            argument, counts[key] = checked(override)
            arguments.append(argument)
    return arguments, counts


def _choices(key: str, value: object) -> list[str]:
    sweep = OverridesParser.create().parse_override(f"{key}={value}").value()
    choices = sweep.list if isinstance(sweep, ChoiceSweep) else []
    return [choice.text if isinstance(choice, QuotedString) else str(choice) for choice in choices]


def _experiment(value: str, overridden: Collection[str]) -> str:
    path = Path(value.strip("'\"")).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") and ("," not in value or path.exists()):
        _register_experiment(path, "own", overridden)
        return "own"
    if "," in value:
        commands = " and ".join(f"`infersweep experiment={name}`" for name in value.split(","))
        raise InputError(f"Hydra would drop the axes of these experiments. Run {commands}.")
    return value


def _explained(error: Exception) -> InputError:
    cause: BaseException = error
    while cause.__cause__:
        cause = cause.__cause__
    if isinstance(cause, MissingConfigException):
        group, _, name = (cause.missing_cfg_file or "").partition("/")
        if extra := _EXTRAS.get(name.partition("_")[0]):
            return InputError(f"hydra/{name} is not installed: pip install 'infersweep[{extra}]'")
        if name.startswith("launcher/"):
            advice = "Use ray, submitit_slurm or submitit_local."
            return InputError(f"There is no hydra/{name}. {advice}")
        if group in GROUPS:
            advice = suggest(name, choices(group))
            if group == "model":
                advice += f" For a model of your own, write model.source={name}"
            return InputError(f"There is no {group} named {name}. {advice}")
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        key = re.search(r"Could not override '(.*)'", str(error))
        options = (f"backend.{option}" for option in backend_options())
        return unknown_key(key[1] if key else str(cause.full_key), options)
    lines = [str(part).partition("\n")[0] for part in dict.fromkeys([error, cause])]
    return InputError(without_secrets(": ".join(filter(None, lines))))
