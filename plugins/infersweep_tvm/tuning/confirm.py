"""Alone, a kernel finds the caches unlike in the model. So the whole model has the last word."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import TypeVar

from infersweep.base import stats
from infersweep.serving.tensors import Arrays, feed_for
from infersweep.serving.timing import time_calls
from infersweep.workers.isolation import isolated, report_progress
from infersweep_tvm.kernels.base import Schedule
from infersweep_tvm.profiling import kernel_seconds
from infersweep_tvm.session import TvmSession

T = TypeVar("T")
Schedules = Mapping[str, Schedule]
FINALISTS = 3
_ROUNDS, _ROUND_SECONDS = 20, 0.02
_CLEAR_GAIN = 0.99


class Referee:
    def __init__(
        self,
        untuned: Path,
        assemble: Callable[[Path, Schedules], None],
        samples: Sequence[Arrays],
        threads: int,
    ) -> None:
        """There is a sample for each gear."""
        self.untuned, self.assemble, self.samples, self.threads = (
            untuned,
            assemble,
            samples,
            threads,
        )

    def kernel_seconds(self, folders: Sequence[Path]) -> list[dict[str, float]]:
        """Of each artifact, for one call of each gear."""

        def profile(session: TvmSession) -> Counter[str]:
            total: Counter[str] = Counter()
            for sample in self.samples:
                total.update(kernel_seconds(session, sample, _ROUND_SECONDS))
            return total

        rounds = self._in_turns(folders, profile)
        return [{name: median(r[name] for r in own) for name in own[0]} for own in rounds]

    def select(self, finalists: Mapping[str, Sequence[Schedule]], scratch: Path) -> Schedules:
        """Builds a model from all the firsts, one from the seconds, and so on."""
        line_ups = [
            {name: ranked[place] for name, ranked in finalists.items() if ranked[place:]}
            for place in range(max(map(len, finalists.values()), default=0))
        ]
        with TemporaryDirectory(dir=scratch) as home:
            folders = [Path(home, str(place)) for place in range(len(line_ups))]
            for place, (folder, line_up) in enumerate(zip(folders, line_ups, strict=True)):
                report_progress("confirming", place, len(line_ups) + 1)
                folder.mkdir()
                self.assemble(folder, line_up)
            default, *others = self.kernel_seconds([self.untuned, *folders])
        chosen = {}
        for name, ranked in finalists.items():
            seconds = [profile[name] for profile in others[: len(ranked)]]
            if min(seconds) < _CLEAR_GAIN * default[name]:
                chosen[name] = ranked[seconds.index(min(seconds))]
        return chosen

    def speedup(self, tuned: Path) -> dict[str, float]:
        def time(session: TvmSession) -> list[float]:
            feeds = [feed_for(session.inputs, sample) for sample in self.samples]
            return time_calls(lambda: list(map(session.run, feeds)), _ROUND_SECONDS, at_least=3)

        return stats.speedup(*self._in_turns([tuned, self.untuned], time))

    def _in_turns(
        self, folders: Sequence[Path], measure: Callable[[TvmSession], T]
    ) -> list[list[T]]:
        def work() -> list[list[T]]:
            sessions = [TvmSession(folder, self.threads) for folder in folders]
            rounds = [[measure(session) for session in sessions] for _ in range(_ROUNDS + 1)]
            return [list(own) for own in zip(*rounds[1:], strict=True)]  # the first warms up

        return isolated(work)  # TVM's threads must not start in a process that forks later
