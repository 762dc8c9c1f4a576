"""Object detection, with DETR-like checkpoints and with graphs in YOLO's layouts."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from infersweep.base.digests import digest
from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset, Model
from infersweep.model.source import Source
from infersweep.serving.boxes import CONFIDENT, LAYOUTS
from infersweep.serving.pipeline import Prediction
from infersweep.serving.tensors import Arrays, Shapes, TensorSpec
from infersweep.tasks.base import Examples, Grades, Scored, Task
from infersweep.tasks.box_metrics import box_agreement, map_grades
from infersweep.tasks.classification import Labelled, label_map, plain
from infersweep.tasks.comparator import losses
from infersweep.tasks.data.annotations import Annotations, read_annotations
from infersweep.tasks.images import ImageTask, examples_of

_FITTING_SHARE = 0.9
"""The share of the data's images that get the processor's own size. The rest are made smaller."""
_MAP_PER_AGREEMENT = 0.1
"""About the share of mAP that is lost for each share of matched boxes. Most moves do no harm."""


class Detection(Labelled, ImageTask):
    """The data may name a graph's classes, and sets the size of a model that pads its images."""

    own_pipeline = "boxes:Detector"
    main_metric = "map"

    @classmethod
    def create(cls, source: Source, model: Model, dataset: Dataset | None) -> Task:
        return cls(source, model, dataset)

    def __init__(self, source: Source, model: Model, dataset: Dataset | None) -> None:
        super().__init__(source, model)
        self.layout, self.outputs = _layout(source)
        self.edges = self._edges()
        data = self._annotations(dataset) if dataset and dataset.path else Annotations([])
        if not (model.labels or source.config.get("id2label")) and source.header:
            self.class_names = (
                _saved_classes(source) or self._classes_in(data) or self._unnamed_classes()
            )
        self._check_classes()
        if self.edges and not model.image.size:
            self.usual_shape = *self.usual_shape[:2], *self._canvas(data)
        is_decided = source.header and source.header.deciding_inputs
        self.real = data.pictures[:1] if is_decided and "transformers" not in self.libraries else []

    @cached_property
    def digest(self) -> str:
        return digest([super().digest, [one.content for one in self.real]])

    def _edges(self) -> list[int] | None:
        """For a processor that keeps an image's proportions: the limits on its two sides."""
        size = self.processor.get("size")
        if isinstance(size, int):  # as older processors save it
            size = {"shortest_edge": size, "longest_edge": self.processor.get("max_size", 1333)}
        edges = [(size or {}).get(f"{side}_edge") for side in ("shortest", "longest")]
        return edges if all(edges) and "transformers" in self.libraries else None  # type: ignore[return-value]

    @property
    def _masks_padding(self) -> bool:
        return not self.source.header and self.source.config.get("model_type") != "yolos"

    def _canvas(self, data: Annotations) -> tuple[int, ...]:
        assert self.edges
        if not data.pictures:
            return tuple(self.edges)
        sizes = np.array([one.size[::-1] for one in data.pictures])
        scales = np.minimum(self.edges[0] / sizes.min(1), self.edges[1] / sizes.max(1))
        own = sizes * scales[:, None] + 1e-6
        if not self._masks_padding:
            return tuple(map(int, sorted(own, key=lambda size: size[1] / size[0])[len(own) // 2]))
        return tuple(map(int, np.quantile(own, _FITTING_SHARE, 0, method="higher")))

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if self.edges and not self._masks_padding:
            yield (
                "This model cannot mask padding, so each image is stretched to input_shape. Images "
                "of other proportions may score lower than with its own processor."
            )

    def declared_class_count(self) -> int | None:
        return (
            None
            if self.source.header and self.model.labels
            else len(self.source.config.get("id2label") or "01")
        )

    def _classes_in(self, data: Annotations) -> list[str]:
        """Refuses a class too many, which would turn a YOLO model's objectness into a class."""
        count, used = len(data.classes), data.used_classes
        if count > 1 and data.classes[0] not in used and count + 4 in self._output_sides():
            raise InputError(
                f"The data's first class, {data.classes[0]}, has no boxes. The model's output fits "
                f"all {count} classes, and also the other {count - 1} with objectness. Name the "
                "model's own classes with model.labels."
            )
        return list(data.classes)

    def _output_sides(self) -> list[int | None]:
        """The last two sizes of a YOLO model's table. Empty for any other model."""
        if not (self.source.header and self.layout == "anchors"):
            return []
        spec = self.source.header.outputs[self.outputs[0]]
        return [spec.fixed(axis) for axis in range(len(spec.dims or ()))][-2:]

    def _unnamed_classes(self) -> list[str]:
        self.only_arrays = self.only_arrays or (
            f"{self.source.path} does not name its classes, and neither does the data. Give "
            "model.labels: a list, or a file with one class a line."
        )
        return []

    def _check_classes(self) -> None:
        count, sides = len(self.class_names), self._output_sides()
        if count and sides and all(sides) and not {count + 4, count + 5} & {*sides}:
            raise InputError(
                f"The output {self.outputs[0]} is {sides[0]}x{sides[-1]}, which does not fit "
                f"{count} classes, with or without objectness. Name its own with model.labels."
            )

    def checkpoint_outputs(self) -> dict[str, TensorSpec]:
        return {
            "logits": TensorSpec("float32", ("batch", "queries", "classes")),
            "pred_boxes": TensorSpec("float32", ("batch", "queries", 4)),
        }

    def options(self) -> dict[str, Any]:
        return super().options() | {
            "layout": self.layout,
            "edges": self.edges if self._masks_padding else None,
        }

    def doubt(self, shapes: Shapes) -> str:
        if self.real or not (self.source.header and self.source.header.deciding_inputs):
            return ""
        return "the image decides how much work NMS does, and it was made up. Give dataset.path."

    def samples(self, shapes: Shapes) -> list[Arrays]:
        if not self.real:
            return super().samples(shapes)
        pipeline = self.open(self.setup(shapes, [shapes]))
        return [arrays for _, arrays in pipeline.batches([self.real[0].source])]

    def _annotations(self, dataset: Dataset) -> Annotations:
        unlabelled = dataset.replace(label_column="none")
        return read_annotations(dataset) or Annotations(self.read_images(unlabelled)[1])

    def read(self, dataset: Dataset) -> Examples:
        self.require_pipeline()
        data = self._annotations(dataset)
        examples = examples_of(data.pictures)
        if dataset.label_column == "none" or not any(data.boxes):
            return examples
        if all(box.is_crowd for own in data.boxes for box in own):
            raise InputError(f"{dataset.path} has only crowds, which mAP leaves out. Add images.")
        classes = self._match({box.kind for own in data.boxes for box in own}, data, dataset)
        labels = [
            [[*b.corners, int(b.is_crowd), classes[b.kind]] for b in own] for own in data.boxes
        ]
        return replace(examples, labels=labels)

    def _match(self, kinds: set[str], data: Annotations, dataset: Dataset) -> dict[str, int]:
        """The model's class for each of the data's: by name, or by number if either has none."""
        known = {str(number): number for number in range(len(self.class_names))}
        if all(re.fullmatch(r"LABEL_\d+", name) for name in self.class_names):
            known |= {plain(name): n for n, name in enumerate(data.classes[: len(known)])}
        known |= {plain(name): number for number, name in enumerate(self.class_names)}
        renamed = {plain(old): plain(new) for old, new in (dataset.labels or {}).items()}
        wanted = {kind: renamed.get(plain(kind), plain(kind)) for kind in sorted(kinds)}
        if others := [kind for kind, name in wanted.items() if name not in known]:
            raise InputError(
                f"{dataset.path}: the model has no class {listing(others, 4)}. It has "
                f"{listing(self.class_names, 8)}. Map each to one of those, as in "
                f"{label_map({others[0]: self.class_names[0]})}."
            )
        return {kind: known[name] for kind, name in wanted.items()}

    def grade(self, predictions: Sequence[Prediction], labels: Sequence[Any]) -> Grades:
        return map_grades([prediction.answer for prediction in predictions], labels)

    def agreement(self, scored: Scored) -> Grades:
        """If neither side finds anything, only the raw outputs can tell them apart."""
        matched = box_agreement(scored.answers, scored.baseline)
        return matched or Grades.of(
            agreement=[1 - fmean(losses(scored.outputs))] * len(scored.answers)
        )

    def expected_loss(self, calls: Sequence[tuple[Arrays, Arrays]]) -> float:
        def boxes(outputs: list[Any]) -> list[list[float]]:
            one = [output[0] if output.shape[:1] == (1,) else output for output in outputs]
            table = np.column_stack(LAYOUTS[self.layout](one, len(self.class_names)))
            return list(table[np.argsort(-table[:, 4])].tolist())

        sides = ([*map(boxes, side)] for side in zip(*self.read_outputs(calls), strict=True))
        if not (matched := box_agreement(*sides)):
            return self.drift(calls)
        return _MAP_PER_AGREEMENT * (1 - matched.metrics["agreement"])

    def differ(self, answer: Any, other: Any) -> bool:
        return self.answer_text(answer, None) != self.answer_text(other, None)

    def answer_text(self, answer: Any, example: Any) -> str:
        """Counts the objects. In a label, an integer crowd flag stands where the score would."""
        shown = (kind for *_, score, kind in answer if isinstance(score, int) or score >= CONFIDENT)
        counts = Counter(self.class_names[kind] for kind in shown)
        return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"


def _layout(source: Source) -> tuple[str, list[str]]:
    """The key in LAYOUTS that reads the model's outputs, and those outputs' names."""
    if not (header := source.header):
        return "queries", ["logits", "pred_boxes"]

    def named(pattern: str) -> str:
        return next((name for name in header.outputs if re.search(pattern, name.lower())), "")

    logits, boxes, scores, kinds = map(named, ("logit", "box", "score", "label|class|cls"))
    if logits and boxes:
        return "queries", [logits, boxes]
    if boxes and scores and kinds and len({boxes, scores, kinds}) == 3:
        is_tensorflow = boxes.startswith("detection_") and "NonMaxSuppression" in header.operators
        return "tensorflow" if is_tensorflow else "columns", [boxes, scores, kinds]
    first, spec = next(iter(header.outputs.items()))
    rank = len(spec.dims or "any")
    width, selects = (
        spec.fixed(rank - 1),
        {"NonMaxSuppression", "TopK", "topk"} & {*header.operators},
    )
    if selects and (width in (6, 7) or (width == 5 and kinds)):
        return "rows", [first, kinds] if width == 5 else [first]
    if rank in (2, 3) and width != 4 and not selects:
        return "anchors", [first]
    given = "; ".join(f"{name} {one.describe()}" for name, one in header.outputs.items())
    raise InputError(
        f"Cannot read boxes from the outputs {given}. Export the model with one table of decoded "
        "boxes, or with outputs named boxes, scores and labels. Or set model.task=tensors."
    )


def _saved_classes(source: Source) -> list[str]:
    """Ultralytics saves them in the file, as the text of a Python dict."""
    with suppress(ValueError, SyntaxError, TypeError, KeyError, AttributeError):
        names = ast.literal_eval(source.header.metadata["names"])  # type: ignore[union-attr]
        return [str(names[number]) for number in range(len(names))]
    return []
