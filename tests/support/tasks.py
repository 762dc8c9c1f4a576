"""Tasks and pipelines for the tiny models, and texts to feed them."""

import pkgutil
import random

from infersweep.manifest import Dataset, Model
from infersweep.model.resolution import resolve_source
from infersweep.serving.host import hiding
from infersweep.serving.tensors import TensorSpec
from infersweep.tasks import task_for
from support.tiny_models import WORDS


def load_task(folder, **keys):
    model = Model(source=str(folder), **keys)
    return task_for(resolve_source(model), model)


def read(folder, path, **keys):
    return load_task(folder).read(Dataset(path=str(path), **keys))


class Recorder:
    def __init__(self, respond, names=("input_ids", "attention_mask", "token_type_ids")):
        self.inputs = dict.fromkeys(names, TensorSpec("float32"))
        self.respond, self.calls = respond, []

    def run(self, inputs):
        self.calls.append(inputs)
        return self.respond(inputs)


def pipeline_of(task, shape, gears=()):
    with hiding("torch"):
        pkgutil.resolve_name(task.pipeline_import.module)
    shapes, *fixed = (dict.fromkeys(task.inputs, one) for one in (shape, *gears))
    return task.open(task.setup(shapes, fixed))


def sentences(count, longest=20):
    chance = random.Random(0)
    return [
        " ".join(chance.choices(WORDS.split(), k=chance.randint(1, longest))) for _ in range(count)
    ]
