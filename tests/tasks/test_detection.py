"""Detectors: each layout of outputs and labels gives the same boxes, and damage is noticed."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import infersweep
from infersweep.base import stats
from infersweep.errors import InputError
from infersweep.manifest import Dataset, Model
from infersweep.model.resolution import resolve_source
from infersweep.serving import boxes
from infersweep.serving.tensors import RefusedError
from infersweep.tasks import box_metrics, task_for
from infersweep.tasks.box_metrics import box_agreement, map_grades
from infersweep.tasks.data.annotations import read_annotations
from support.tasks import Recorder
from support.tiny_models import graph

# A 128x64 image is halved, and lies 16 pixels down on the 64x64 input.
LETTERBOX = {"pad": True, "fill": 114, "mean": 0, "std": 1}
IN_IMAGE = [[20, 8, 60, 40], [80, 0, 128, 64]]
CORNERS = np.float32(IN_IMAGE) / 2 + [0, 16, 0, 16]
CENTRES = np.hstack([(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]])
SCORES, KINDS = np.float32([[0.9], [0.6]]), np.float32([[2], [0]])
BY_CLASS = np.eye(3)[[2, 0]]


def with_duplicates(table):
    """Adds a fainter copy of each row, which NMS must drop, and rows that found nothing."""
    fainter = np.hstack([table[:, :4] + 0.01 * table[:, :4], table[:, 4:] * 0.9])
    return np.vstack([fainter, table, np.zeros((20, table.shape[1]))])[None]


PLAIN = with_duplicates(np.hstack([CENTRES, BY_CLASS * SCORES]))
OBJECTNESS = with_duplicates(np.hstack([CENTRES, SCORES, BY_CLASS]))
LAYOUTS = {
    "v8": {"y": PLAIN.transpose(0, 2, 1)},
    "v8, rows first": {"y": PLAIN},
    "v8, as shares": {"y": PLAIN / [64, 64, 64, 64, 1, 1, 1]},
    "v5": {"y": OBJECTNESS},
    "v5, rows last": {"y": OBJECTNESS.transpose(0, 2, 1)},
    "nms, v10": {"y": np.hstack([CORNERS, SCORES, KINDS])[None]},
    "nms, v7": {"y": np.hstack([KINDS * 0, CORNERS, KINDS, SCORES])},
    "nms, mmdeploy": {"dets": np.hstack([CORNERS, SCORES])[None], "labels": KINDS.T},
    "nms, torchvision": {"boxes": CORNERS, "labels": KINDS[:, 0], "scores": SCORES[:, 0]},
    "nms, tensorflow": {
        "detection_boxes": CORNERS[None, :, [1, 0, 3, 2]] / 64,
        "detection_classes": KINDS.T + 1,
        "detection_scores": SCORES.T,
    },
}


def detector(path, outputs, has_nms=False):
    """A graph that always gives these outputs."""
    declared = ", ".join(f"float{list(a.shape)} {name}" for name, a in outputs.items())
    lines = "m = ReduceMean<keepdims=0>(images) z = Mul(m, zero) "
    lines += " ".join(f"{name} = Add(z, {name}_value)" for name in outputs)
    lines += " kept = NonMaxSuppression(b, s)" * has_nms
    values = {f"{name}_value": np.float32(array) for name, array in outputs.items()}
    text = f"(float[1, 3, 64, 64] images) => ({declared}) {{ {lines} }}"
    onnx.save(graph(text, zero=np.float32(0), b=(1, 2, 4), s=(1, 1, 2), **values), path)
    return path


def task_of(file, dataset=None, labels=("cat", "dog", "bus")):
    model = Model(source=str(file), task="object-detection", image=LETTERBOX, labels=labels)
    return task_for(resolve_source(model), model, dataset)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_boxes_in_the_images_own_pixels(tmp_path, layout):
    task = task_of(detector(tmp_path / "a.onnx", LAYOUTS[layout], layout.startswith("nms")))
    pipeline = task.open(task.setup(task.gears({})[0], ()))
    session = Recorder(lambda _: LAYOUTS[layout], ["images"])
    (found,) = map(pipeline.present, pipeline.predict(session, [Image.new("RGB", (128, 64))]))
    assert [(one["label"], round(one["score"], 3)) for one in found] == [("bus", 0.9), ("cat", 0.6)]
    np.testing.assert_allclose([[*one["box"].values()] for one in found], IN_IMAGE, atol=0.01)
    assert session.calls[0]["images"][0, 0, [15, 16], 0] == pytest.approx([114 / 255, 0])


def coco(folder, count=3):
    (folder / "val2017").mkdir(parents=True)
    content = {"images": [], "annotations": []}
    content["categories"] = [
        {"id": 9, "name": "bus"},
        {"id": 1, "name": "cat"},
        {"id": 4, "name": "dog"},
    ]
    for n in range(count):
        Image.new("RGB", (128, 64), (n, 0, 0)).save(folder / f"val2017/{n}.png")
        content["images"].append({"id": n, "file_name": f"{n}.png", "width": 128, "height": 64})
        for (left, top, right, bottom), kind in zip(IN_IMAGE, (9, 1), strict=True):
            box = [left, top, right - left, bottom - top]
            content["annotations"].append({"image_id": n, "category_id": kind, "bbox": box})
    (folder / "annotations").mkdir()
    (file := folder / "annotations/instances_val2017.json").write_text(json.dumps(content))
    return file


def yolo(folder, count=3):
    for part in ("images/val", "labels/val"):
        (folder / part).mkdir(parents=True)
    for n in range(count):
        Image.new("RGB", (128, 64), (n, 0, 0)).save(folder / f"images/val/{n}.png")
        polygon = "0 0.625 0 1 0 1 1 0.625 1"
        (folder / f"labels/val/{n}.txt").write_text(f"2 0.3125 0.375 0.3125 0.5\r\n\n{polygon}")
    (folder / "data.yaml").write_text("val: images/val\nnames: {0: cat, 1: dog, 2: bus}")
    return folder


@pytest.mark.parametrize("name", ["", "data.yaml", "images/val", "labels/val"])
def test_yolo_labels_equal_cocos_and_name_the_classes(tmp_path, name):
    file = detector(tmp_path / "a.onnx", LAYOUTS["v5"])
    datasets = (Dataset(path=str(p)) for p in (coco(tmp_path / "c"), yolo(tmp_path / "y") / name))
    theirs, ours = (task_of(file, one, labels=None).read(one) for one in datasets)
    assert ours.labels == theirs.labels == [[[*IN_IMAGE[0], 0, 2], [*IN_IMAGE[1], 0, 0]]] * 3


def test_a_detector_is_swept_scored_and_shipped(sweep, tmp_path):
    given = (
        f"model.source={detector(tmp_path / 'a.onnx', LAYOUTS['nms, v10'], has_nms=True)}",
        "model.task=object-detection",
        "model.image={pad: true, mean: 0, std: 1}",
    )
    result = sweep(*given, f"dataset.path={coco(tmp_path / 'c')}")["onnxruntime"]
    assert result.recommended
    assert [result.metrics[name] for name in ("map", "map50")] == pytest.approx([1, 1])
    found = infersweep.load(tmp_path / "out")(tmp_path / "c/val2017/0.png")
    assert found[0]["box"] == {"xmin": 20, "ymin": 8, "xmax": 60, "ymax": 40}
    wrong = "model.labels=[dog,bus,cat]", f"dataset.path={yolo(tmp_path / 'y')}"
    assert not sweep(*given, *wrong, folder="wrong")["onnxruntime"].recommended
    assert "Check model.labels and model.image" in sweep.verdicts[0].advice


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("y/labels/val/1.txt", "2 0.3125", "7 0.3125", r"1\.txt, line 1: .* under 3"),
        ("y/labels/val/1.txt", "0.375", "24", "as shares of the image"),
        ("y/data.yaml", "bus", "tram", "no class tram.*dataset.labels"),
        ("c/annotations/instances_val2017.json", '"width": 128', '"width": 256', "would not fit"),
        ("c/annotations/instances_val2017.json", '"bbox"', '"box"', "'bbox' is missing"),
        ("c/annotations/instances_val2017.json", '"bbox": [20', '"bbox": [NaN', r"bbox \[nan"),
        ("c/annotations/instances_val2017.json", "1.png", "gone.png", "there is no gone.png"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, file, old, new, message):
    roots = {"c": coco(tmp_path / "c"), "y": yolo(tmp_path / "y")}
    (tmp_path / file).write_text((tmp_path / file).read_text().replace(old, new))
    dataset = Dataset(path=str(roots[file[0]]))
    with pytest.raises(InputError, match=message):
        task_of(detector(tmp_path / "a.onnx", LAYOUTS["v8"]), dataset).read(dataset)


def test_a_crowd_flag_may_be_saved_as_text(tmp_path):
    file = coco(tmp_path)
    file.write_text(file.read_text().replace('"bbox"', '"iscrowd": "0", "bbox"'))
    boxes = read_annotations(Dataset(path=str(file))).boxes
    assert [box.is_crowd for box in boxes[0]] == [False, False]


def test_classes_that_do_not_fit_the_output_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not fit 9 classes"):
        task_of(detector(tmp_path / "a.onnx", LAYOUTS["v8"]), labels=tuple("abcdefghi"))


def scene(seed, images=30):
    """Labels, with a rare class 3, and a fair detector's boxes for them."""
    chance, wanted, found = np.random.default_rng(seed), [], []
    for image in range(images):
        starts = chance.uniform(0, 200, (chance.integers(1, 6), 2))
        corners = np.hstack([starts, starts + chance.uniform(20, 80, starts.shape)])
        kinds = [3 if image == n == 0 else int(chance.integers(3)) for n in range(len(starts))]
        wanted.append(
            [
                [*c, int(k != 3 and chance.random() < 0.1), k]
                for c, k in zip(corners, kinds, strict=True)
            ]
        )
        near = corners + chance.normal(0, 2, corners.shape)
        own = [[*c, chance.uniform(0.4, 1), k] for c, k in zip(near, kinds, strict=True)]
        found.append(sorted(own, key=lambda box: -box[4]))
    return found, wanted


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_a_resample_scores_as_pycocotools_scores_those_images(seed):
    found, wanted = scene(seed, images=8)
    counts = np.random.default_rng(seed).multinomial(8, [1 / 8] * 8)
    drawn = (
        [one for one, n in zip(s, counts, strict=True) for _ in range(n)] for s in (found, wanted)
    )
    (ours,) = box_metrics.weighted_maps(box_metrics._evaluated(found, wanted), counts[None])
    assert ours == pytest.approx(map_grades(*drawn).metrics["map"], abs=1e-9)


DAMAGE = {
    "nothing found": lambda box: None,
    "a rare class lost": lambda box: None if box[5] == 3 else box,
    "boxes shifted": lambda box: [box[0] + 4, box[1], box[2] + 4, *box[3:]],
    "classes swapped": lambda box: [*box[:5], box[5] ^ 1],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_misses_the_goal_with_labels_and_without(damage):
    found, wanted = scene(0)
    damaged = [list(filter(None, map(DAMAGE[damage], own))) for own in found]
    ours, theirs = map_grades(damaged, wanted), map_grades(found, wanted)
    maps = ours.metrics["map"], theirs.metrics["map"]
    kept = stats.resampled_retention(*maps, ours.resampled["map"], theirs.resampled["map"])
    assert kept.low <= kept.value < 0.9
    assert min(box_agreement(damaged, found).metrics.values()) < 0.9
    assert box_agreement(found, found).metrics == {"agreement": 1, "agreement_f1": 1}


def test_an_unused_first_class_is_not_taken_for_objectness(tmp_path):
    content = json.loads((file := coco(tmp_path)).read_text())
    content["categories"].append({"id": 0, "name": "objects"})  # as Roboflow adds it
    file.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"objects, has no boxes.*model\.labels"):
        task_of(detector(tmp_path / "a.onnx", LAYOUTS["v5"]), Dataset(path=str(file)), labels=None)


def test_boxes_that_the_graph_did_not_decode_are_refused():
    raw = np.random.default_rng(0).normal(size=(50, 8))
    with pytest.raises(RefusedError, match="does not decode"):
        boxes.LAYOUTS["anchors"]([raw], 3)
