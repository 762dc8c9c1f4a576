"""Saves a PyTorch module from the caller's own process as a .pt2, with its example inputs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from infersweep.errors import InputError

PROGRAM, INPUTS = "model.pt2", "inputs.npz"


def save_module(folder: Path, module: Any, inputs: Any) -> None:
    """The batch is dynamic if the module allows it. Every other size is the example's."""
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"model= takes an eager torch.nn.Module, and got a {type(module).__name__}. Name a "
            "file or a Hub model in the overrides: model.source=PATH."
        )
    args, named = _arguments(inputs)
    if getattr(getattr(module, "config", None), "use_cache", False):  # a cache is no tensor
        named = {"use_cache": False} | named
    with _evaluating(module):
        try:
            program = _with_dynamic_batch(module, args, named) or torch.export.export(
                module, args, named
            )
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(
                f"torch.export cannot capture the model on these inputs ({cause}). Check that "
                "model(*inputs) runs, and that no `if` in it depends on a tensor's values."
            ) from error
    program.example_inputs = None  # they would be pickled
    torch.export.save(program, folder / PROGRAM)
    tensors = (value for value in pytree.tree_leaves((args, named)) if torch.is_tensor(value))
    arrays = (
        (one.float() if one.dtype == torch.bfloat16 else one).numpy(force=True) for one in tensors
    )
    specs = program.graph_signature.input_specs
    names = (
        s.arg.name for s in specs if s.kind.name == "USER_INPUT" and not hasattr(s.arg, "value")
    )
    np.savez(folder / INPUTS, allow_pickle=False, **dict(zip(names, arrays, strict=True)))


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if inputs is None:
        raise InputError("A module needs an example: inputs=TENSOR, a tuple, or a dict by name.")
    given = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    both = ((), dict(inputs)) if isinstance(inputs, Mapping) else (given, {})
    args, named = pytree.tree_map_only(np.ndarray, torch.tensor, both)
    return args, named


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _with_dynamic_batch(module: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """None if that fails. torch.export fixes any size of 1, so it gets the example twice."""
    axes = torch.export.ShapesCollection()

    def doubled(tensor: Any) -> Any:
        if tensor.ndim:
            axes[tensor := torch.cat([tensor, tensor])] = {0: torch.export.Dim.DYNAMIC}
        return tensor

    with suppress(Exception):
        example = pytree.tree_map_only(torch.Tensor, doubled, (args, named))
        program = torch.export.export(module, *example, dynamic_shapes=axes)
        with torch.no_grad():  # a squeeze(), say, acts differently on a batch of one
            ours, theirs = (one(*args, **named) for one in (program.module(), module))
        torch.testing.assert_close(*map(pytree.tree_leaves, (ours, theirs)), equal_nan=True)
        return program
    return None
