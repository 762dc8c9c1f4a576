"""A parallel, vectorised schedule for any operator that has no custom kernel."""

import math
from contextlib import suppress
from typing import Any

from infersweep_tvm.kernels.base import WORTH_THREADS
from infersweep_tvm.library import s_tir, tirx
from infersweep_tvm.target import Processor


def scheduled(function: Any, processor: Processor) -> Any:
    body = function.body
    if not isinstance(body, s_tir.SBlockRealize) or body.block.name_hint != "root":
        return function  # its loops are handwritten, as in TVM's scan or sort
    schedule = s_tir.Schedule(function, error_render_level="none")
    remaining = []
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        try:
            schedule.compute_inline(block)
        except s_tir.ScheduleError:  # an output, or a reduction
            remaining.append(block)
    for block in remaining:
        with suppress(s_tir.ScheduleError):  # the block then stays serial, which is still correct
            _schedule_block(schedule, block, processor)
    return schedule.mod["main"]


def _schedule_block(schedule: Any, block: Any, processor: Processor) -> None:
    loops, statement = list(schedule.get_loops(block)), schedule.get(block)
    if len(loops) != len(statement.iter_vars):
        return
    kinds = [variable.iter_type for variable in statement.iter_vars]
    spatial = [
        loop for loop, kind in zip(loops, kinds, strict=True) if kind == tirx.IterVar.DataPar
    ]
    reducing = [
        loop for loop, kind in zip(loops, kinds, strict=True) if kind != tirx.IterVar.DataPar
    ]
    if not spatial:
        return
    work = math.prod(int(schedule.get(loop).extent) for loop in loops)
    lanes = math.gcd(int(schedule.get(spatial[-1]).extent), processor.lanes)
    rows, vector = schedule.split(spatial.pop(), [None, lanes])
    # A long row stays a separate loop: the index divisions of a fused one cost more than the work.
    outer = [*spatial, rows]
    if math.prod(int(schedule.get(loop).extent) for loop in spatial) >= 4 * processor.threads:
        outer = spatial
    schedule.reorder(*spatial, rows, *reducing, vector)
    if work >= WORTH_THREADS * processor.lanes:
        schedule.parallel(schedule.fuse(*outer))
    if lanes > 1:
        schedule.vectorize(vector)
