"""What a model takes and gives, read without loading its weights."""

import shlex
from dataclasses import dataclass

from infersweep.manifest import OPEN, Model
from infersweep.model.resolution import resolve_source
from infersweep.model.shapes import example_shapes, outline
from infersweep.model.task_kinds import TENSORS, inferred_task
from infersweep.serving.tensors import TensorSpec, format_shapes
from infersweep.tasks import task_for


@dataclass(frozen=True)
class Inspection:
    source: str
    task: str | None
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    opset: int | None
    """None for a checkpoint, as are its operators: it has no graph until it is exported."""
    size_mb: float | None
    """None for a Hub model that is not yet downloaded."""
    operators: dict[str, int] | None
    notes: tuple[str, ...]
    command: str

    def __str__(self) -> str:
        size = "" if self.size_mb is None else f"{self.size_mb:,.1f} MB"
        facts = filter(None, [self.task, f"opset {self.opset}" if self.opset else "", size])
        lines = [f"{self.source}: {', '.join(facts)}"]
        width = max(map(len, [*self.inputs, *self.outputs]))
        for title, tensors in (("Inputs", self.inputs), ("Outputs", self.outputs)):
            lines += ["", f"{title}:"]
            lines += [f"  {n:{width}}  {s.dtype:8} {s.describe()}" for n, s in tensors.items()]
        if self.operators:
            lines += ["", "Operators:", *(f"  {n:5} {name}" for name, n in self.operators.items())]
        lines += ["", *self.notes] if self.notes else []
        return "\n".join([*lines, "", "Sweep it with:", f"  {self.command}"])


def inspect(name: str) -> Inspection:
    model = Model(source=name)
    source = resolve_source(model, with_weights=False)
    task, header = task_for(source, model), source.header
    words = ["infersweep", f"model.source={for_hydra(name)}"]
    if not (header or inferred_task(source.config)):
        words.append(f"model.task={source.task}")
    has_texts = any(spec.dtype == "object" for spec in task.inputs.values())
    shapes = example_shapes(task.inputs, task.usual_shape)
    is_open = any(OPEN in shape for shape in outline(task.inputs, {}, task.usual_shape).values())
    if needs_inputs := has_texts or bool(task.doubt(shapes)):
        words.append("dataset.path=inputs.npz")
    elif is_open and not (header and header.example_shapes):
        words.append(f"input_shape={for_hydra(format_shapes(shapes))}")
    saving = "It needs real inputs. Save one call's with numpy.savez('inputs.npz', NAME=array)."
    words.append(f"backend={'pytorch,' * (source.kind == 'checkpoint')}onnxruntime,tvm")
    files, weights = source.all_files, (source.base or source).files
    has_weights = header or any(file.suffix in (".safetensors", ".bin") for file in weights)
    return Inspection(
        source=name,
        task=None if source.task == TENSORS else source.task,
        inputs=dict(header.inputs) if header else task.checkpoint_inputs(),
        outputs=dict(header.outputs) if header else task.checkpoint_outputs(),
        opset=header.opsets.get("ai.onnx") if header else None,
        size_mb=sum(file.stat().st_size for file in files) / 1e6 if has_weights else None,
        operators=dict(header.operators.most_common()) if header else None,
        notes=(*task.notes(), *[saving] * needs_inputs),
        command=shlex.join(words),
    )


def for_hydra(value: str) -> str:
    is_plain = value.isascii() and not set(value) & set(",;'\"[]{}()=$ \\")
    return value if is_plain else '"' + value.replace('"', '\\"').replace("${", "\\${") + '"'
