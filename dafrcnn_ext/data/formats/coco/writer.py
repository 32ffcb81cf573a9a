"""Write a dataset, or detections on one, as COCO."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....files import write_atomically
from ...dataset import OBJECT, Dataset
from .annotations import IGNORED_CATEGORY

CHUNK_SIZE = 50_000


def convert_to_coco(dataset: Dataset, boxes: NDArray[Any]) -> dict[str, Any]:
    """Return the images and classes of `dataset`, with `boxes` (its objects, or detections) as the annotations.

    Category and annotation ids count from 1. Images keep the dataset's ids.
    """
    return {
        "info": {},
        "images": [
            {"id": key, "file_name": name, "width": width, "height": height}
            for key, name, (width, height) in zip(dataset.ids, dataset.files, dataset.sizes.tolist(), strict=True)
        ],
        "categories": [{"id": key, "name": name} for key, name in enumerate(dataset.classes, 1)],
        "annotations": _build_annotations(dataset, boxes, 1),
    }


def write_coco(dataset: Dataset, boxes: NDArray[Any], path: Path, description: str = "") -> None:
    """Write `convert_to_coco`'s file atomically, in chunks.

    So that it reads back to the same images from anywhere, "info" has the relative and the absolute "image_roots", and
    each image its "file_size". Objects are followed by the dataset's ignored regions, as crowds of `IGNORED_CATEGORY`.
    """
    header = convert_to_coco(dataset, boxes[:0])
    root = dataset.root.resolve()
    header["info"] = {
        "description": description,
        "image_roots": [os.path.relpath(root, path.parent.resolve()), str(root)],
    }
    for image in header["images"]:
        with suppress(OSError):  # a video's frames may have no files
            image["file_size"] = os.path.getsize(os.path.normpath(root / image["file_name"]))  # noqa: PTH202
    if boxes.dtype == OBJECT and len(dataset.ignored_regions):
        header["categories"].append({"id": len(dataset.classes) + 1, "name": IGNORED_CATEGORY})
        regions = np.zeros(len(dataset.ignored_regions), OBJECT)
        regions[["image", "box"]] = dataset.ignored_regions
        regions[["label", "crowd"]] = (len(dataset.classes), True)
        boxes = np.concatenate([boxes, regions])
    with write_atomically(path) as partial, partial.open("wb") as file:
        file.write(json.dumps(header, separators=(",", ":")).encode().removesuffix(b"]}"))
        for start in range(0, len(boxes), CHUNK_SIZE):
            annotations = _build_annotations(dataset, boxes[start : start + CHUNK_SIZE], start + 1)
            file.write(b"," * bool(start) + json.dumps(annotations, separators=(",", ":"))[1:-1].encode())
        file.write(b"]}")


def _build_annotations(dataset: Dataset, boxes: NDArray[Any], first_id: int) -> list[dict[str, Any]]:
    is_objects = boxes.dtype == OBJECT
    bboxes = boxes["box"].copy()
    bboxes[:, 2:] -= bboxes[:, :2]
    numbers = boxes["segmentation"].tolist() if is_objects and dataset.segmentations else [0] * len(boxes)
    columns = {
        "id": range(first_id, first_id + len(boxes)),
        "image_id": [dataset.ids[index] for index in boxes["image"].tolist()],
        "category_id": (boxes["label"] + 1).tolist(),
        "bbox": bboxes.round(4).tolist(),
        "area": dataset.compute_areas(boxes).round(4).tolist(),
        # CVAT refuses an annotation without these two keys.
        "iscrowd": boxes["crowd"].astype(int).tolist() if is_objects else [0] * len(boxes),
        "segmentation": [dataset.decode_segmentation(number) if number else [] for number in numbers],
    }
    if not is_objects:
        columns["score"] = boxes["score"].round(8).tolist()
    elif boxes["difficult"].any():
        columns["difficult"] = boxes["difficult"].astype(int).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
