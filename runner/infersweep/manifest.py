"""The typed schema of a manifest. Defaults and comments are in conf/config.yaml."""

import os
import re
from collections.abc import Iterator, Mapping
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

from infersweep.errors import InputError, suggest

UserPath = Annotated[
    Path,
    BeforeValidator(lambda value: str(value) if isinstance(value, int) else value),
    AfterValidator(lambda path: path.expanduser().absolute()),
]
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(min_length=1),
]


class Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False
    )

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


R = TypeVar("R", bound=Record)


class Model(Record):
    source: str | None
    name: str | None
    task: str | None
    revision: str | None
    trust: bool


class BackendChoice(Record):
    """Keys other than `name` are the backends' own options."""

    model_config = ConfigDict(extra="allow")
    name: str

    @property
    def options(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}


class Quantization(Record):
    name: Literal["none", "dynamic_int8", "arm64", "avx2", "avx512", "avx512_vnni"] = "none"
    per_channel: bool | None = None
    reduce_range: bool | None = None
    operators: Names | None = None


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


class Dataset(Record):
    path: UserPath | None
    limit: PositiveInt | None
    input_columns: Names | None
    label_column: str | None
    labels: dict[str, str] | None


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
    scope: Literal["model"]

    @model_validator(mode="after")
    def _a_call_each_round(self) -> Self:
        if self.iterations and self.iterations < self.rounds:
            raise InputError(f"measure.iterations must be at least measure.rounds, {self.rounds}.")
        return self


class Mlflow(Record):
    tracking_uri: str
    experiment: Annotated[str, Field(min_length=1, max_length=256)]

    @field_validator("tracking_uri", mode="before")
    @classmethod
    def _default_store(cls, uri: object) -> object:
        return uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db"

    @field_serializer("tracking_uri")
    def _without_secrets(self, uri: str) -> str:
        return re.sub(r"(?<=://).*@|\?.*", "", uri)


class Manifest(Record):
    model: Model
    backend: BackendChoice
    optimization: Literal["none", "O1", "O2", "O3", "all"]
    quantization: Quantization
    precision: Literal["fp32"]
    device: Literal["cpu"]
    tuning: Tuning
    input_shape: str | dict[str, str | list[int]] | list[int] | None
    dataset: Dataset
    baseline: str | None
    reference: dict[Literal["checkpoint", "onnx"], str]
    goal: Goal
    measure: Measure
    timeout: PositiveFloat
    output_dir: UserPath
    cache_dir: UserPath
    mlflow: Mlflow

    @field_validator("cache_dir", mode="before")
    @classmethod
    def _default_cache(cls, folder: object) -> object:
        return folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "infersweep")

    @property
    def lossy(self) -> bool:
        return self.quantization.name != "none" or self.optimization == "O3"

    def plain(self, backend: str) -> Self:
        """The same model, shape and data on `backend`, with nothing done to the model."""
        return self.replace(
            backend=BackendChoice(name=backend),
            optimization="none",
            quantization=Quantization(),
            precision="fp32",
            tuning=Tuning(),
        )


def validate(kind: type[R], values: object, prefix: str = "") -> R:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = prefix + ".".join(map(str, problem["loc"][:2]))
        if problem["type"] == "extra_forbidden":
            raise unknown_key(key) from None
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if key.startswith("input_shape"):
            key, message = "input_shape", "write it like 1x128 or data:1x3x224x224"
        raise InputError(f"{key} cannot be {problem['input']!r}: {message}.") from None


def unknown_key(key: str) -> InputError:
    keys = []
    for name, field in Manifest.model_fields.items():
        keys += [name, *(f"{name}.{sub}" for sub in getattr(field.annotation, "model_fields", ()))]
    advice = suggest(key, keys)
    if advice.startswith("Choose"):
        advice = "`infersweep --help` lists the keys."
    return InputError(f"{key} is not a manifest key. {advice}")


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys that are set, with their values."""
    for key, value in values.items():
        if isinstance(value, Mapping) and not prefix:
            yield from flatten(value, f"{key}.")
        elif value is not None:
            yield prefix + key, value
