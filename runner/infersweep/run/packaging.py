"""Saves what a job's artifact needs in order to answer: its tokenizer and pipeline.json."""

import json
import shutil
from dataclasses import asdict
from math import prod
from pathlib import Path

from infersweep.plan.jobs import Job
from infersweep.results.records import PIPELINE
from infersweep.serving.predictor import DESCRIPTION, PIPELINE_FORMAT
from infersweep.steps import Facts


def describe_pipeline(job: Job, facts: Facts) -> list[Path]:
    """Gives the files that it wrote to the job's pipeline/ folder."""
    folder, task, shapes, target = job.folder / PIPELINE, job.task, job.shapes, job.request.target
    folder.mkdir(exist_ok=True)
    copies = []
    for name, file in task.pipeline_files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        copies.append(shutil.copyfile(file, folder / name))
    if not job.fixed_gears:
        shapes = task.served_shapes(shapes)
    elif task.pads_rows:  # the longest gear then serves any text that the others do
        name = next(iter(shapes))
        shapes = max(job.gears, key=lambda gear: prod(gear[name][1:]))
    runtime = *target.runtime, *job.backend.runtime_for(task.source)
    description = {
        "format_version": PIPELINE_FORMAT,
        "pipeline": task.pipeline,
        "only_arrays": task.only_arrays,
        "setup": asdict(task.setup(shapes, job.fixed_gears)),
        "threads": len(target.cores),
        "cpu_needs": facts.cpu_needs,
        "device": target.device,
        "libraries": ["numpy", *target.beside_pipeline(runtime), *task.libraries],
        "python": target.python,
        "runtime": target.runtime,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2))
    return [*copies, folder / DESCRIPTION]
