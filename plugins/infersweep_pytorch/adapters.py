"""Merges a PEFT adapter into its base."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from infersweep.backend import Source
from infersweep.errors import UnsupportedError
from infersweep_pytorch.session import LOADING, from_pretrained, require_weights

import peft  # isort: skip (the session imports torchvision first)

_PREFIX = "base_model.model."


def merge(out: Path, *, model: Path, source: Source) -> None:
    """Refuses to leave a weight random, or to drop one of the adapter's, where PEFT only warns."""
    classes = {int(number): name for number, name in source.config.get("id2label", {}).items()}
    settings = {"id2label": classes, "label2id": None} if classes else {}
    base, report = from_pretrained(model, ignore_mismatched_sizes=True, **settings)
    base.config.problem_type = source.config.get("problem_type")
    with TemporaryDirectory(dir=out) as scratch:
        source.copy_to(Path(scratch))
        saved = peft.load_peft_weights(scratch, device="cpu")
        config = peft.PeftConfig.from_pretrained(scratch)
        if rows := _table_rows(base, saved, getattr(config, "trainable_token_indices", None)):
            base.resize_token_embeddings(rows, mean_resizing=False)
        config.task_type = None  # a task would add a head that the adapter may not have
        whole = getattr(config, "modules_to_save", None) or ()
        config.modules_to_save = [m for m in whole if any(f"{m}." in key for key in saved)] or None
        adapted = peft.PeftModel(base, config)
        loading = adapted.load_adapter(scratch, "default", torch_device="cpu")
    if unfit := [*loading.unexpected_keys, *loading.missing_keys]:
        raise UnsupportedError(
            f"The adapter does not fit its base: {unfit[0].removeprefix(_PREFIX)} is in only one "
            "of them. Check model.task, and base_model_name_or_path in adapter_config.json."
        )
    unset = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    merged = adapted.merge_and_unload(safe_merge=True)
    require_weights(merged, unset - {key.removeprefix(_PREFIX) for key in saved}, source.task)
    merged.save_pretrained(out)
    for file in (model / LOADING, *model.glob("*.py")):
        shutil.copyfile(file, out / file.name)


def _table_rows(base: Any, saved: dict[str, Any], trained_tokens: Any) -> int | None:
    """The size of the embedding table, if the adapter was trained with added tokens."""
    if not hasattr(base.config, "vocab_size"):
        return None
    table = base.get_input_embeddings()
    name = next(name for name, module in base.named_modules() if module is table)
    sizes = [
        len(weights)
        for key, weights in saved.items()
        if re.fullmatch(rf"{_PREFIX}{name}(\.token_adapter)?(\.base_layer)?\.weight", key)
    ]
    lists = trained_tokens.values() if isinstance(trained_tokens, dict) else [trained_tokens or ()]
    added = {index for own in lists for index in own if index >= len(table.weight)}
    # Rows that the adapter neither holds nor trains would be random, so a gap adds none.
    whole = len(table.weight) + len(added)
    return max(sizes, default=whole if added and max(added) == whole - 1 else None)
