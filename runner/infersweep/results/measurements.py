"""The numbers that are measured for a job."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from infersweep.manifest import Record

CALLS_FOR_P99 = 100


class Measurements(Record):
    """Only what was measured is stored. Tasks and backends add names, such as `accuracy`."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float] = Field(init=False)

    latency_mean_ms: float = 0
    latency_max_ms: float = 0
    latency_min_ms: float = 0
    latency_std_ms: float = 0
    latency_p50_ms: float = 0
    latency_p90_ms: float = 0
    latency_p99_ms: float = 0
    throughput: float = 0
    speedup: float = 0
    """Over the baseline that was timed beside it. It is 0 if there was none."""
    speedup_low: float = 0
    speedup_high: float = 0
    model_size_mb: float = 0
    peak_memory_mb: float = 0
    load_s: float = 0
    build_s: float = 0
    output_max_abs_diff: float = 0
    output_cosine: float = 0
    retention: float | None = None
    retention_low: float = 0
    retention_high: float = 0
    truncated: float = 0
    """The share of the examples that were cut to fit."""
    peak_device_memory_mb: float = 0

    @classmethod
    def of_calls(cls, rounds: Sequence[Sequence[float]], batch: int) -> Self:
        ms = np.concatenate(rounds) * 1e3
        p50, p90, p99 = np.percentile(ms, [50, 90, 99])
        summary = cls(latency_p50_ms=p50, latency_p90_ms=p90, throughput=batch * 1e3 / ms.mean())
        summary |= cls(latency_mean_ms=ms.mean(), latency_std_ms=ms.std(ddof=1))
        summary |= cls(latency_min_ms=ms.min(), latency_max_ms=ms.max())
        return summary | cls(latency_p99_ms=p99) if len(ms) >= CALLS_FOR_P99 else summary

    def __or__(self, more: "Measurements | Mapping[str, float]") -> Self:
        given = more.model_dump() if isinstance(more, Measurements) else more
        return self.model_validate({**self.model_dump(), **given})

    def __getitem__(self, name: str) -> float:
        """For a name that is data, such as a task's main metric."""
        return float(self.model_dump()[name])

    def __contains__(self, name: str) -> bool:
        return name in self.model_dump()

    @model_serializer(mode="wrap")
    def _only_measured(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}
