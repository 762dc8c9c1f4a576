"""If one of these fails after an upgrade of Hydra, mend compose/hydra_internals.py."""

import inspect
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import infersweep
from infersweep.compose.hydra_internals import multirun_config, stored
from infersweep.compose.manifests import CONF

LOADER = "hydra._internal.config_loader_impl:ConfigLoaderImpl"
USED = {
    "hydra._internal.callbacks:Callbacks": "config",
    "hydra._internal.callbacks:Callbacks.on_multirun_start": "self config",
    "hydra._internal.callbacks:Callbacks.on_multirun_end": "self config",
    "hydra._internal.hydra:Hydra.compose_config": "self config_name overrides run_mode",
    "hydra._internal.config_repository:ConfigRepository.group_exists": "self config_path",
    f"{LOADER}._apply_overrides_to_config": "overrides cfg",
    f"{LOADER}.load_sweep_config": "self master_config sweep_overrides",
    "hydra.core.plugins:Plugins.instantiate_launcher": "self hydra_context task_function config",
    "hydra.core.plugins:Plugins.instantiate_sweeper": "self hydra_context task_function config",
    "hydra.types:HydraContext": "config_loader callbacks",
}


@pytest.mark.parametrize(("name", "parameters"), USED.items())
def test_hydra_still_has_the_private_function(name, parameters):
    advice = f"Hydra has changed {name}. Mend compose/hydra_internals.py."
    try:
        found = list(inspect.signature(resolve_name(name)).parameters)
    except (ImportError, AttributeError):
        pytest.fail(advice)
    assert found[: len(parameters.split())] == parameters.split(), advice


def test_hydra_still_keeps_its_state_where_we_reach_for_it(manifests):
    manifests("model.source=net.onnx")
    assert stored("backend")["tvm.yaml"].node["name"] == "tvm"
    with multirun_config(CONF, ["timeout=7"]) as config:
        assert (config.timeout, config.hydra.overrides.task) == (7, ["timeout=7"])


def test_no_other_file_uses_the_private_api():
    private = re.compile(r"hydra\._|GlobalHydra|Plugins\.|\.repo\b|load_sweep_config|_apply_over")
    files = Path(infersweep.__file__).parents[1].rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == [
        "hydra_internals.py"
    ]
