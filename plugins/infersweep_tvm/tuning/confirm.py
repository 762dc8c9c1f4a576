"""Retimes the best schedules in the whole model, where caches behave unlike in isolation."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from infersweep.bench.search import Evaluator
from infersweep.serving.tensors import Arrays
from infersweep.serving.timing import MeteredSession
from infersweep.workers.isolation import report_progress
from infersweep_tvm.kernels.base import Schedule
from infersweep_tvm.profiling import kernel_seconds

Schedules = Mapping[str, Schedule]
FINALISTS = 3
_ROUND_SECONDS = 0.02
_CLEAR_GAIN = 0.99


@dataclass(frozen=True)
class Referee:
    untuned: Path
    assemble: Callable[[Path, Schedules], None]
    samples: Sequence[Arrays]
    """One input for each gear."""
    evaluator: Evaluator

    def kernel_seconds(self, folders: Sequence[Path]) -> list[dict[str, float]]:
        """For each artifact, each kernel's seconds over one call of every gear."""

        def profile(loaded: MeteredSession) -> Counter[str]:
            total: Counter[str] = Counter()
            for sample in self.samples:
                total.update(kernel_seconds(loaded.session, sample, _ROUND_SECONDS))
            return total

        rounds = self.evaluator.in_turns(folders, profile)
        return [
            {name: median(r[name] for r in profiles) for name in profiles[0]} for profiles in rounds
        ]

    def select(self, finalists: Mapping[str, Sequence[Schedule]], scratch: Path) -> Schedules:
        """Builds a model from each kernel's best schedule, one from the second best, and so on.

        Returns each kernel's fastest finalist, if that clearly beats the default.
        """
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
