"""Grades boxes: mAP against labels, and agreement with a baseline's boxes."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from infersweep.serving.boxes import CONFIDENT, overlaps
from infersweep.tasks.base import Grades

Boxes = Sequence[Sequence[Any]]
"""One image's boxes: corners, then a prediction's score or a label's crowd flag, then the class."""

_RESAMPLES = 200
_OVERLAPS = np.linspace(0.5, 0.95, 10)
_CHANCE = 0.004  # boxes that are placed at random score about 0; the verdict adds the noise


def map_grades(found: Sequence[Boxes], wanted: Sequence[Boxes]) -> Grades:
    """COCO's mAP. It is no mean over images, so its interval comes from resampling them."""
    evaluation = _evaluated(found, wanted)
    precision = evaluation.eval["precision"]
    present = precision[:, :, precision[0, 0, :, 0, 0] >= 0]
    metrics = {"map": float(present.mean()), "map50": float(present[0].mean())}
    evenly = np.full(len(found), 1 / len(found))
    counts = np.random.default_rng(0).multinomial(len(found), evenly, _RESAMPLES)
    return Grades(metrics, {}, _CHANCE, resampled={"map": weighted_maps(evaluation, counts)})


def _evaluated(found: Sequence[Boxes], wanted: Sequence[Boxes]) -> Any:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def collection(images: Sequence[Boxes], key: str) -> Any:
        boxes = ((image, box) for image, own in enumerate(images) for box in own)
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": kind} for kind in {box[5] for own in wanted for box in own}],
            "annotations": [
                {"id": id_, "image_id": image, "category_id": kind, "area": 1, "iscrowd": 0}
                | {"bbox": [left, top, right - left, bottom - top], key: value}
                for id_, (image, (left, top, right, bottom, value, kind)) in enumerate(boxes, 1)
            ],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(collection(wanted, "iscrowd"), collection(found, "score"), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 2]], [100]  # all sizes as one
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def weighted_maps(evaluation: Any, counts: NDArray[Any]) -> list[float]:
    """The mAP for each row of `counts`, which says how often each image was drawn.

    It reuses pycocotools' matches. Its own `accumulate` would take minutes for so many draws.
    """
    images, recalls = counts.shape[1], evaluation.params.recThrs
    by_class = np.full((len(evaluation.params.catIds), len(counts)), np.nan)
    for kind, averages in enumerate(by_class):
        own = list(filter(None, evaluation.evalImgs[kind * images : (kind + 1) * images]))
        order = np.argsort(-np.concatenate([one["dtScores"] for one in own]), kind="stable")
        image_of = np.concatenate([[one["image_id"]] * len(one["dtScores"]) for one in own])
        matched, ignored = (
            np.hstack([one[key] for one in own])[:, order] > 0 for key in ("dtMatches", "dtIgnore")
        )
        objects: Any = sum(counts[:, one["image_id"]] * np.sum(one["gtIgnore"] == 0) for one in own)
        for draw in np.flatnonzero(objects):
            weights = counts[draw, image_of[order].astype(int)] * ~ignored
            right = np.cumsum(weights * matched, 1)
            precision = np.pad(right / np.maximum(np.cumsum(weights, 1), 1), [(0, 0), (0, 1)])
            best = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
            places = [np.searchsorted(row / objects[draw], recalls) for row in right]
            averages[draw] = np.take_along_axis(best, np.array(places), 1).mean()
    known = np.isfinite(by_class)
    return list(map(float, np.nansum(by_class, 0) / np.maximum(known.sum(0), 1)))


def box_agreement(ours: Sequence[Boxes], theirs: Sequence[Boxes]) -> Grades | None:
    """The share of either side's confident boxes that the other has too. None if there are none.

    `agreement_f1` counts each class alike, so that a rare one cannot be lost unseen.
    """
    credits = [_credits(a, b) + _credits(b, a) for a, b in zip(ours, theirs, strict=True)]
    if not (sizes := Counter(kind for own in credits for kind, _ in own)):
        return None
    per_box, per_class = len(ours) / sizes.total(), len(ours) / len(sizes)
    return Grades.of(
        agreement=[1 - per_box * sum(1 - credit for _, credit in own) for own in credits],
        agreement_f1=[1 - per_class * sum((1 - c) / sizes[k] for k, c in own) for own in credits],
    )


def _credits(boxes: Boxes, others: Boxes) -> list[tuple[int, float]]:
    """Each confident box's class, and the share of COCO's IoU thresholds at which it is matched.

    Its match needs only half of its score, so that a box near the threshold is not counted as lost.
    """
    free, credits = np.array(others, float).reshape(-1, 6), []
    for *corners, score, kind in (box for box in boxes if box[4] >= CONFIDENT):
        may_match = (free[:, 5] == kind) & (free[:, 4] >= score / 2)
        shared = overlaps(np.array([corners]), free[:, :4])[0] * may_match
        if (free[:, :4] == corners).all(1)[may_match].any():  # even a box with no area
            shared = (free[:, :4] == corners).all(1) * may_match
        credit = fmean(shared.max(initial=0) >= _OVERLAPS)
        free = np.delete(free, shared.argmax(), 0) if credit else free
        credits.append((kind, credit))
    return credits
