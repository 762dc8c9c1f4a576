"""Downloads from the Hugging Face Hub."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from infersweep.errors import InputError

_OTHER_FOLDERS = "[!0-9]*/*"  # all subfolders but Sentence Transformers' numbered ones
FILE = "hf://"
SAFE_WEIGHTS, PICKLED_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"


def download(
    key: str, name: str, revision: str | None, patterns: Sequence[str], all_folders: bool = False
) -> Path:
    """Returns the snapshot's folder, which is named after its commit. `key` is for errors."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    skipped = None if all_folders else _OTHER_FOLDERS
    try:
        options: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": skipped}
        return Path(snapshot_download(name, revision=revision, **options))
    except (OSError, ValueError) as error:
        raise _not_found(key, name, type(error).__name__) from None


def download_onnx(name: str, revision: str | None, file: str, beside: Sequence[str]) -> Path:
    snapshot = download("model.source", name, revision, beside)
    if file.endswith(".onnx"):  # also fetches external data, such as FILE.onnx_data
        download("model.source", name, snapshot.name, [f"{glob.escape(file)}*"], all_folders=True)
    if not (file.endswith(".onnx") and (snapshot / file).is_file()):
        raise InputError(f"{name} has no ONNX file {file}. Write {FILE}OWNER/NAME/FILE.onnx")
    return snapshot


def refuse_onnx_only(name: str, commit: str) -> None:
    files = _file_names(name, commit)
    graphs = [file for file in files if file.endswith(".onnx")]
    if graphs and not any(file.endswith((".safetensors", ".bin")) for file in files):
        source = f"{FILE}{name}/{min(graphs, key=len)}"
        raise InputError(f"{name} holds no checkpoint; name the file: model.source={source}")


def has_pickled_weights(name: str, commit: str) -> bool:
    """Whether the model has only pickled weights. Most older models have safetensors too."""
    files = _file_names(name, commit)
    is_safe = any(fnmatch(file, SAFE_WEIGHTS) for file in files)
    return not is_safe and any(fnmatch(file, PICKLED_WEIGHTS) for file in files)


def _file_names(name: str, commit: str) -> list[str]:
    """The repository's files. Empty if the Hub is unreachable."""
    from huggingface_hub import model_info

    try:
        return [file.rfilename for file in model_info(name, revision=commit).siblings or ()]
    except OSError:
        return []


def data_set(name: str, subset: str | None, split: str) -> Any:
    """The split as a memory-mapped Arrow table."""
    with _datasets(name) as datasets:
        return datasets.load_dataset(name, subset, split=split).data.table


def held_out_split(name: str, subset: str | None) -> str:
    """Validation, else test, else the first that the data set has."""
    with _datasets(name) as datasets:
        offered = datasets.load_dataset_builder(name, subset).config.data_files or ["train"]
    return str(next((s for s in ("validation", "test") if s in offered), next(iter(offered))))


@contextmanager
def _datasets(name: str) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is not a local path. To read data sets from the Hugging Face Hub: "
            "pip install 'infersweep[datasets]'"
        ) from None
    datasets.disable_progress_bars()
    try:
        yield datasets
    except (OSError, ValueError, RuntimeError) as error:
        raise _not_found("dataset.path", name, " ".join(str(error).split())[:300]) from None


def _not_found(key: str, name: str, cause: str) -> InputError:
    return InputError(
        f"{key}: {name} is not a local path, and the Hugging Face Hub download failed ({cause}). "
        "Check the name and the network; a private one needs HF_TOKEN."
    )
