"""The typed schema of a manifest. Defaults and comments are in conf/config.yaml."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from infersweep.base.digests import digest
from infersweep.base.files import expanded
from infersweep.errors import InputError, suggest, without_secrets
from infersweep.serving.tensors import Shape, Shapes, format_shape

UserPath = Annotated[
    Path,
    BeforeValidator(lambda value: str(value) if isinstance(value, int) else value),
    AfterValidator(lambda path: expanded(path).absolute()),
]
T = TypeVar("T")
Several = Annotated[
    tuple[T, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    Field(min_length=1),
]
"""A list. A single value may be written without brackets."""
Names = Several[str]
Label = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, bool) else x)]
"""YAML reads TRUE as a boolean."""
MAX_GEARS, MAX_JOBS = 100, 10_000
DEFAULT_SCOPE = "model"
UNNAMED = ""
OPEN = -1
"""In a shape, an axis whose size is not yet known. A gear may give it."""
PLACES = {"output_dir", "cache_dir", "mlflow", "report"}
"""The keys that say where results go. A sweep has one value of each, and they change no job."""


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


R = TypeVar("R", bound=Record)


class ImageSettings(Record):
    size: Annotated[Several[PositiveInt], Field(max_length=2)] | None = None
    channels: Literal[1, 3] | None = None
    crop: Annotated[float, Field(ge=0.1, le=1)] | None = None
    pad: bool = False
    fill: Annotated[int, Field(ge=0, le=255)] = 0
    centered: bool = True
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    bgr: bool = False
    mean: Several[float] | None = None
    std: Several[PositiveFloat] | None = None

    @property
    def given(self) -> bool:
        """Whether it replaces a checkpoint's own processor."""
        return self.replace(size=None, channels=None) != ImageSettings()

    @model_validator(mode="after")
    def _one_way_to_fit(self) -> Self:
        if self.crop and self.pad:
            raise InputError("model.image has both crop and pad. Choose one.")
        return self


class Prompts(Record):
    query: str | None = None
    document: str | None = None


class Model(Record):
    source: str | None = None
    name: str | None = None
    task: str | None = None
    revision: str | None = None
    trust: bool = False
    labels: tuple[str, ...] | str | None = None
    tokenizer: str | None = None
    image: ImageSettings = ImageSettings()
    prompts: Prompts = Prompts()
    inputs: UserPath | None = None


class BackendChoice(Record):
    """Any other keys are the backends' own options."""

    model_config = ConfigDict(extra="allow")
    name: str
    python: str | None = None
    """An absolute path. Symbolic links are kept, since a virtual environment's Python is one."""

    @field_validator("python")
    @classmethod
    def _absolute(cls, text: str | None) -> str | None:
        if not text:
            return None
        path = expanded(Path(shutil.which(text) or text)).absolute()
        return str(path / "bin/python" if path.is_dir() else path)

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    def options_as(self, kind: type[R]) -> R:
        """Validates the options that `kind` declares. The rest belong to other backends."""
        own = {key: value for key, value in self.options.items() if key in kind.model_fields}
        return validate(kind, own, prefix="backend.")


class Quantization(Record):
    name: str = "none"
    """A recipe's name."""
    per_channel: bool | None = None
    reduce_range: bool | None = None
    operators: Names | None = None
    method: Literal["minmax", "entropy", "percentile"] | None = None
    fused: bool | None = None
    keep_float: Names | None = None
    budget: PositiveFloat | None = None


class Tuning(Record):
    trials: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    tuner: Literal["xgb", "random", "grid"] = "xgb"
    early_stopping: PositiveInt | None = None
    number: PositiveInt = 3
    repeat: PositiveInt = 5
    min_repeat_ms: Annotated[float, Field(ge=0)] = 4
    timeout: PositiveFloat = 10
    flush_cache: bool = False
    records: UserPath | None = None
    seed: NonNegativeInt = 0

    @property
    def wanted(self) -> bool:
        return bool(self.trials or self.records)


class Data(Record):
    path: str | None = None
    """Absolute, unless it names a data set on the Hub."""
    limit: PositiveInt | None = None
    seed: int | None = None
    subset: str | None = None
    split: str | None = None
    input_columns: Names | None = None

    @field_validator("path")
    @classmethod
    def _absolute(cls, text: str | None) -> str | None:
        path = expanded(Path(text or ""))
        is_hub_id = re.fullmatch(r"\w[\w.-]*/\w[\w-]*(\.\d[\w.-]*)?", text or "", re.ASCII)
        is_remote = is_hub_id and not path.parent.exists()
        return text if not text or is_remote else str(path.absolute())


class Dataset(Data):
    label_column: str | None = None
    labels: dict[Label, Label] | None = None


class Goal(Record):
    min_retention: Annotated[float, Field(ge=0, le=1)]
    max_latency_ms: PositiveFloat | None
    max_size_mb: PositiveFloat | None


class Measure(Record):
    seconds: PositiveFloat
    iterations: PositiveInt | None
    rounds: Annotated[int, Field(ge=2, le=1000)]
    warmup: NonNegativeInt | None
    threads: PositiveInt | None
    scope: str

    @model_validator(mode="after")
    def _a_call_each_round(self) -> Self:
        if self.iterations and self.iterations < self.rounds:
            raise InputError(f"measure.iterations must be at least measure.rounds, {self.rounds}.")
        return self


class Mlflow(Record):
    tracking_uri: str
    experiment: Annotated[str, Field(min_length=1, max_length=256)]
    log_model: bool = False

    @field_validator("tracking_uri", mode="before")
    @classmethod
    def _default_store(cls, uri: object) -> object:
        return uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"

    @field_serializer("tracking_uri")
    def _without_secrets(self, uri: str) -> str:
        return without_secrets(uri)


class Report(Record):
    examples: bool = False


class Manifest(Record):
    model: Model
    backend: BackendChoice
    exporter: Literal["torch", "optimum"] = "torch"
    optimization: Literal["none", "O1", "O2", "O3", "all", "exact", "compile"]
    quantization: Quantization
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    device: str
    tuning: Tuning
    input_shape: str | dict[str, str | list[int]] | list[int] | None
    dynamic_dims: Annotated[Several[Several[PositiveInt]], Field(max_length=MAX_GEARS)] | None
    dataset: Dataset
    calibration: Data
    baseline: str | None
    reference: dict[Literal["checkpoint", "onnx"], str]
    goal: Goal
    measure: Measure
    contenders: bool
    profile: bool
    timeout: PositiveFloat
    output_dir: UserPath
    cache_dir: UserPath
    mlflow: Mlflow
    report: Report = Report()

    @model_validator(mode="before")
    @classmethod
    def _unsaid_precision(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Leaves a null precision unset, so that a backend's own config file may choose it."""
        return {key: value for key, value in values.items() if value or key != "precision"}

    @field_validator("cache_dir", mode="before")
    @classmethod
    def _default_cache(cls, folder: object) -> object:
        return folder or default_cache()

    @field_validator("dynamic_dims")
    @classmethod
    def _even_gears(cls, gears: Any) -> Any:
        if gears and len(set(map(len, gears))) > 1:
            raise ValueError("each gear needs as many sizes as the others")
        return gears and tuple(dict.fromkeys(gears))

    @property
    def settings_digest(self) -> str:
        """Equal for manifests that ask for the same job."""
        return digest(self.model_dump(mode="json", exclude=PLACES))

    def plain(self, backend: str) -> Self:
        """The same model, shape and data on `backend`, with nothing done to the model."""
        return self.replace(
            backend=BackendChoice(name=backend),
            exporter="torch",
            optimization="none",
            quantization=Quantization(),
            precision="fp32",
            tuning=Tuning(),
            calibration=Data(),
        )


def parse_shapes(value: str | Mapping[str, str | Sequence[int]] | Sequence[int] | None) -> Shapes:
    """Reads `input_shape`. A shape given without a name is under UNNAMED."""
    if value is None:
        return {}
    if isinstance(value, Mapping):
        return {name: _parse_shape(dims) for name, dims in value.items()}
    if not isinstance(value, str):
        return {UNNAMED: _parse_shape(value)}
    # Names may hold colons, as in TensorFlow's input:0, so the shape follows the last one.
    parts = [part.strip().rpartition(":") for part in value.strip("; ").split(";")]
    shapes = {name: _parse_shape(dims) for name, _, dims in parts}
    if len(shapes) < len(parts) or (len(parts) > 1 and UNNAMED in shapes):
        raise InputError(f"input_shape={value} must name each input once, as in 'a:1x3;b:1x8'.")
    return shapes


def _parse_shape(dims: str | Sequence[int]) -> Shape:
    text = dims.strip("[] ") if isinstance(dims, str) else format_shape(dims)
    sizes = [] if text in ("", "scalar") else re.split(r"\s*[xX,]\s*", text)
    if not all(re.fullmatch(r"-1|[0-9]{1,18}", size) for size in sizes):
        raise InputError(
            f"input_shape: {text} is not a shape. Give whole sizes, as in 1x128 or "
            "data:1x3x224x224."
        )
    return tuple(map(int, sizes))


def default_cache() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "infersweep")
    except RuntimeError:
        raise InputError("There is no home folder for the cache. Give cache_dir=FOLDER.") from None


def validate(kind: type[R], values: object, prefix: str = "") -> R:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        depth = 3 if problem["loc"][:2] in (("model", "image"), ("model", "prompts")) else 2
        key = prefix + ".".join(map(str, problem["loc"][:depth]))
        if problem["type"] == "extra_forbidden":
            raise unknown_key(key) from None
        key = "dynamic_dims" if key.startswith("dynamic_dims") else key
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if key.startswith("input_shape"):
            key, message = "input_shape", "write it like 1x128 or data:1x3x224x224"
        if key == "mlflow":
            raise InputError("mlflow is a group of keys. Write mlflow.tracking_uri=...") from None
        given = without_secrets(repr(problem["input"]))[:80]
        raise InputError(f"{key} cannot be {given}: {message}.") from None


def keys_of(kind: object, prefix: str = "") -> Iterator[str]:
    for name, field in getattr(kind, "model_fields", {}).items():
        yield prefix + name
        yield from keys_of(field.annotation, f"{prefix}{name}.")


def unknown_key(key: str, more: Iterable[str] = ()) -> InputError:
    keys = [*keys_of(Manifest), *more]
    by_last_word = [known for known in keys if known.endswith(f".{key}")]
    advice = f"Did you mean {' or '.join(by_last_word)}?" if by_last_word else suggest(key, keys)
    if re.fullmatch(r"batch(_size)?|(max_)?(seq(uence)?_)?len(gth)?", key):
        advice = "Sizes go in input_shape, as in input_shape=8x128."
    if advice.startswith("Choose"):
        advice = "`infersweep --help` lists the keys."
    return InputError(f"{key} is not a manifest key. {advice}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys that are set, with their values."""
    for key, value in values.items():
        if isinstance(value, Mapping) and key not in ("labels", "input_shape"):  # users' own keys
            yield from flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
