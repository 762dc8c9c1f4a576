"""Lets a sweep name a PyTorch module that exists only in the caller's process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from infersweep import cache
from infersweep.base.files import locked
from infersweep.cli.inspection import for_hydra
from infersweep.compose.manifests import compose
from infersweep.errors import InputError
from infersweep.model.modules import INPUTS, PROGRAM, save_module


@contextmanager
def naming(module: object, inputs: object, overrides: Sequence[str]) -> Iterator[list[str]]:
    """Saves the module in the cache, and gives the overrides that name it there."""
    keys = {override.partition("=")[0] for override in overrides}
    if keys & {"model", "model.source", "model.inputs"}:
        raise InputError("Give the model once: as model= and inputs=, or in the overrides.")
    places = [one for one in overrides if one.startswith(("cache_dir=", "experiment="))]
    cache_dir = compose(places, Path())[0].cache_dir
    home = cache.keep(cache_dir, partial(save_module, module=module, inputs=inputs))
    given = {"model.source": home / PROGRAM, "model.inputs": home / INPUTS}
    named = {} if "model.name" in keys else {"model.name": type(module).__name__}
    with locked(home, exclusive=False):  # against pruning
        yield [f"{key}={for_hydra(str(value))}" for key, value in (given | named).items()]
