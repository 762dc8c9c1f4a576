"""Reads images with their boxes: a COCO annotations file, or YOLO's folders of labels."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from infersweep.errors import InputError, listing
from infersweep.manifest import Dataset
from infersweep.tasks.data.formats import json_form, read_json, read_lines
from infersweep.tasks.data.images import Picture, images_in, picture
from infersweep.tasks.data.tables import selected

_YAML = (".yaml", ".yml")
_NAMES_FILES = ("classes.txt", "obj.names")
_SPLITS = ("val", "valid", "validation", "test")


class Box(NamedTuple):
    corners: list[float]
    """Left, top, right and bottom, in the upright image's pixels."""
    kind: str
    """Its class's name, or its number if the data names no classes."""
    is_crowd: bool = False


class Annotations(NamedTuple):
    pictures: list[Picture]
    boxes: Sequence[list[Box]] = ()
    classes: Sequence[str] = ()
    """The data's classes, in its own order. Empty if it does not name them."""
    used_classes: Collection[str] = ()
    """Those that have boxes, counting the images that dataset.limit leaves out."""


def read_annotations(dataset: Dataset) -> Annotations | None:
    """None if the data is only images."""
    path = Path(dataset.path or "")
    if path.suffix.lower() == ".json" and json_form(path) == "object":
        content = read_json(path)
        return (
            _coco(path, content, dataset)
            if isinstance(content, dict) and "images" in content
            else None
        )
    if path.suffix.lower() in _YAML:
        return _yolo(_split_folder(path, dataset), path, dataset)
    if not path.is_dir():
        return None
    described = next((file for file in sorted(path.iterdir()) if file.suffix in _YAML), None)
    if described and "names" in _read_yaml(described):
        return _yolo(_split_folder(described, dataset), described, dataset)
    if path.name == "labels" or path.parent.name == "labels":
        path = _twin(path, "labels", "images")
    if found := _yolo(path, None, dataset):
        return found
    for file in sorted([*path.glob("*.json"), *path.glob("annotations/instances*.json")]):
        if dataset.label_column != "none" and '"annotations"' in "".join(read_lines(file)):
            raise InputError(
                f"{path} holds COCO annotations. Name their file, dataset.path={file}, or score by "
                "agreement: dataset.label_column=none."
            )
    return None


def _coco(path: Path, content: dict[str, Any], dataset: Dataset) -> Annotations:
    try:
        names = {one["id"]: str(one["name"]) for one in content.get("categories", ())}
        boxes = defaultdict(list)
        for one in content.get("annotations", ()):
            left, top, width, height = map(float, one["bbox"])
            corners = [left, top, left + width, top + height]
            if not (math.isfinite(sum(corners)) and min(width, height) >= 0):
                raise ValueError(f"the bbox {one['bbox']} is not left, top, width and height")
            is_crowd = bool(int(one.get("iscrowd") or 0))
            boxes[str(one["image_id"])].append(Box(corners, names[one["category_id"]], is_crowd))
        if strays := boxes.keys() - {str(image["id"]) for image in content["images"]}:
            raise InputError(
                f"{path} has boxes for the image {min(strays)}, which it does not list."
            )
        images = selected(content["images"], dataset)
        pictures = [_coco_picture(path, image) for image in images]
        own = [boxes[str(image["id"])] for image in images]
        used = {box.kind for every in boxes.values() for box in every}
        return Annotations(pictures, own, [names[id_] for id_ in sorted(names)], used)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is not in COCO's format ({cause}). It needs images with an id and a "
            "file_name, categories with an id and a name, and annotations with an image_id, a "
            "category_id and a bbox."
        ) from None


def _coco_picture(path: Path, image: dict[str, Any]) -> Picture:
    name, split = image["file_name"].replace("\\", "/"), path.stem.rpartition("_")[2]
    inner = split, f"images/{split}", "images", "data", ""
    folders = [home / one for home in (path.parent, path.parent.parent) for one in inner]
    if not (folder := next((one for one in folders if (one / name).is_file()), None)):
        raise InputError(
            f"{path}: there is no {name} in {listing(folders, 5)}. Put the images there."
        )
    found = picture(folder, name, str(path))
    stated = image.get("width"), image.get("height")
    if all(stated) and tuple(map(int, stated)) != found.size:  # type: ignore[arg-type]
        raise InputError(
            f"{path} says that {name} is {stated[0]}x{stated[1]}, and upright it is "
            f"{found.size[0]}x{found.size[1]}, so its boxes would not fit. Use the original images."
        )
    return found


def _yolo(folder: Path, described: Path | None, dataset: Dataset) -> Annotations | None:
    """Labels lie beside each image, or in `labels` beside `images`. No file means no object."""
    labels = {
        image: min(filter(Path.is_file, (_twin(text, "images", "labels"), text)), default=None)
        for image in images_in(folder)
        for text in [image.with_suffix(".txt")]
    }
    if not any(labels.values()):
        if described:
            raise InputError(f"{described} leads to {folder}, which has no images with labels.")
        return None
    images, classes = selected(labels, dataset), _yolo_classes(folder, described)
    pictures = [picture(folder, str(image), str(folder)) for image in images]
    files = zip(map(labels.get, images), pictures, strict=True)
    boxes = [_yolo_boxes(file, one.size, classes) if file else [] for file, one in files]
    return Annotations(pictures, boxes, classes, used_classes=classes)


def _yolo_boxes(file: Path, size: tuple[int, int], classes: list[str]) -> list[Box]:
    """A line is a class, then a box's centre and size or a polygon's points, as shares."""
    boxes = []
    for number, line in enumerate(read_lines(file), 1):
        if not line.strip():
            continue
        try:
            kind, *values = map(float, line.split())
        except ValueError:
            kind, values = -1, []
        fits = kind.is_integer() and 0 <= kind < (len(classes) or math.inf) if values else False
        if not (
            fits
            and len(values) >= 4
            and len(values) % 2 == 0
            and all(-0.5 <= v <= 1.5 for v in values)
        ):
            known = f" under {len(classes)}" * bool(classes)
            raise InputError(
                f"{file}, line {number}: write a class's number{known}, then the box's centre, "
                "width and height as shares of the image, as in `0 0.5 0.5 0.2 0.1`."
            )
        xs, ys = values[::2], values[1::2]
        if len(values) == 4:
            xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
        corners = [
            end(axis) * side
            for end in (min, max)
            for axis, side in zip((xs, ys), size, strict=True)
        ]
        boxes.append(Box(corners, classes[int(kind)] if classes else str(int(kind))))
    return boxes


def _yolo_classes(folder: Path, described: Path | None) -> list[str]:
    homes = folder, folder / "labels", _twin(folder, "images", "labels"), *folder.parents[:2]
    for file in [described] if described else (home / "data.yaml" for home in homes):
        if file.is_file() and (names := _read_yaml(file).get("names")):
            return list(
                map(str, names if isinstance(names, list) else map(names.get, sorted(names)))
            )
    listed = next(
        (file for home in homes for n in _NAMES_FILES if (file := home / n).is_file()), None
    )
    return list(filter(None, map(str.strip, read_lines(listed)))) if listed else []


def _split_folder(described: Path, dataset: Dataset) -> Path:
    settings, home = _read_yaml(described), described.parent
    splits = [dataset.split] if dataset.split else _SPLITS
    if not (given := next(filter(None, map(settings.get, splits)), None)):
        if dataset.split:
            raise InputError(
                f"{described} has no {dataset.split}. Name a folder of images instead."
            )
        return home
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    tried = [
        home / str(settings.get("path") or "") / str(given),
        home / str(given).removeprefix("../"),
    ]
    if not (folder := next(filter(Path.is_dir, tried), None)):
        raise InputError(
            f"{described} names {given}, which is no folder. Name the folder of images."
        )
    return folder


def _read_yaml(file: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load("".join(read_lines(file)))
    except yaml.YAMLError as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    return content if isinstance(content, dict) else {}


def _twin(path: Path, old: str, new: str) -> Path:
    """The same path with the last folder named `old` renamed."""
    parts = list(path.parts[::-1])
    if old in parts:
        parts[parts.index(old)] = new
    return Path(*parts[::-1])
