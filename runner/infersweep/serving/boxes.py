"""Object detection: reads each layout of a detector's outputs as boxes in the image's pixels."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .classes import softmax
from .images import Images
from .pipeline import Outputs, Prediction, Row
from .tensors import RefusedError, format_shape

Array = NDArray[Any]
Found = tuple[Array, Array, Array]
"""Each box's corners (left, top, right, bottom), score and class."""

CONFIDENT = 0.3
"""The score from which a box is shown. Metrics count the fainter ones too."""
_FAINTEST, _NMS_OVERLAP, _MOST_BOXES = 0.01, 0.65, 100
_MOST_NEGATIVE = 0.02  # undecoded sizes are logarithms; a decoded one is negative only by accident


def overlaps(boxes: Array, others: Array) -> Array:
    """The intersection over union of each box with each of the others."""
    a, b = boxes[:, None], others[None]
    shared = (
        (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(-1)
    )
    both = sum((one[..., 2:] - one[..., :2]).prod(-1) for one in (a, b))
    return np.asarray(shared / np.maximum(both - shared, 1e-12))


def _corners(centres: Array) -> Array:
    middle, half = centres[:, :2], centres[:, 2:4] / 2
    return np.hstack([middle - half, middle + half])


def _queries(outputs: Outputs, classes: int) -> Found:
    """DETR's softmax has a last class for "no object". Its successors use a sigmoid."""
    logits, boxes = outputs[0], _corners(outputs[1])
    if logits.shape[-1] > classes:
        scores = softmax(logits)[:, :-1]
        return boxes, scores.max(1), scores.argmax(1)
    rows, kinds = np.divmod(np.argsort(-logits.ravel(), kind="stable")[:_MOST_BOXES], classes)
    return boxes[rows], 0.5 + 0.5 * np.tanh(logits[rows, kinds] / 2), kinds


def _anchors(outputs: Outputs, classes: int) -> Found:
    """YOLO's rows: a box's centre and size, perhaps its objectness, and each class's score."""
    table, widths = outputs[0], (4 + classes, 5 + classes)
    table = table if table.shape[-1] in widths else table.T
    if table.ndim != 2 or table.shape[1] not in widths:
        shape = format_shape(outputs[0].shape)
        raise RefusedError(
            f"An output of {shape} does not fit {classes} classes. Check model.labels."
        )
    if np.mean(table[:, 2:4] < 0) > _MOST_NEGATIVE:
        raise RefusedError(
            "The output's boxes have negative sizes, so the graph does not decode them. Export it "
            "with decoding, as YOLOX does with --decode_in_inference."
        )
    scores = table[:, -classes:] * (table[:, 4:5] if table.shape[1] == widths[1] else 1)
    return _suppressed(_corners(table), scores.max(1), scores.argmax(1))


def _suppressed(boxes: Array, scores: Array, kinds: Array) -> Found:
    """Non-maximum suppression, within each class."""
    left, kept = np.flatnonzero(scores > _FAINTEST), list[int]()
    left = left[np.argsort(-scores[left], kind="stable")]
    while len(left) and len(kept) < _MOST_BOXES:
        best, left = left[0], left[1:]
        kept.append(best)
        is_near = overlaps(boxes[[best]], boxes[left])[0] > _NMS_OVERLAP
        left = left[~(is_near & (kinds[left] == kinds[best]))]
    return boxes[kept], scores[kept], kinds[kept]


def _rows(outputs: Outputs, _: int) -> Found:
    """After NMS: corners, score and class; or the batch's number, corners, class and score."""
    table = outputs[0].reshape(-1, outputs[0].shape[-1])
    if table.shape[1] == 7:
        return table[:, 1:5], table[:, 6], table[:, 5]
    return table[:, :4], table[:, 4], outputs[1].ravel() if outputs[1:] else table[:, 5]


def _columns(outputs: Outputs, _: int) -> Found:
    """After NMS: the corners, scores and classes, each in an output of its own."""
    return outputs[0].reshape(-1, 4), outputs[1].ravel(), outputs[2].ravel()


def _tensorflow(outputs: Outputs, classes: int) -> Found:
    """The same from TensorFlow, which puts y before x and counts classes from 1."""
    boxes, scores, kinds = _columns(outputs, classes)
    return boxes[:, [1, 0, 3, 2]], scores, kinds - 1


LAYOUTS: dict[str, Callable[[Outputs, int], Found]] = {
    "queries": _queries,
    "anchors": _anchors,
    "rows": _rows,
    "columns": _columns,
    "tensorflow": _tensorflow,
}


class Detector(Images):
    """An answer lists the boxes, the best first, each as its corners, score and class."""

    def decode(self, rows: Sequence[tuple[Row, Outputs]]) -> Prediction:
        ((row, outputs),) = rows
        classes, (place, size) = len(self.options["classes"]), row.context
        boxes, scores, kinds = LAYOUTS[self.options["layout"]](outputs, classes)
        is_box = np.isfinite(boxes).all(1) & (scores > _FAINTEST) & (kinds >= 0)
        if (kinds[is_box] >= classes).any():
            raise RefusedError(
                f"It found class {kinds.max():.0f}, but model.labels names {classes}."
            )
        kept = np.flatnonzero(is_box)[np.argsort(-scores[is_box], kind="stable")[:_MOST_BOXES]]
        boxes = boxes[kept].astype(float)
        if np.abs(boxes).max(initial=0) <= 2:  # shares of the input, and not its pixels
            shape = row.arrays["pixel_values"].shape
            boxes *= np.tile(shape[1::-1] if self.options["channels_last"] else shape[:0:-1], 2)
        boxes = (boxes - np.tile(place[:2], 2)) / np.tile(place[2:], 2)
        boxes = boxes.clip(0, 1) * np.tile(size, 2)
        found = zip(
            boxes.round(2).tolist(), scores[kept].tolist(), kinds[kept].tolist(), strict=True
        )
        return Prediction([[*box, score, int(kind)] for box, score, kind in found])

    def present(self, prediction: Prediction) -> Any:
        return [
            {
                "label": self.options["classes"][kind],
                "score": score,
                "box": dict(zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)),
            }
            for *box, score, kind in prediction.answer
            if score >= CONFIDENT
        ]
