"""Overlaps between detections and ground truth, in memory that follows the number of boxes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as mask_utils

from ..data import Dataset

type RLE = dict[str, Any]

PAIR = np.dtype([("detection", "i8"), ("object", "i8"), ("overlap", "f8")])
# The most detections of one image whose overlaps are held at once.
CHUNK_SIZE = 1024


def group_indices(keys: NDArray[np.integer]) -> dict[int, NDArray[np.intp]]:
    """Return the ascending indices at which each value of `keys` occurs."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts)[1:], strict=True))


def iterate_overlaps(
    dataset: Dataset, detections: NDArray[Any], crowds_by_area: bool, masks: Sequence[RLE] | None = None
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64]]]:
    """Yield indices of detections (D,) and of objects (G,) in one image, with their IoU (D, G), 0 across classes.

    Args:
        crowds_by_area: for a crowd, give the fraction of the detection that lies inside it, as COCO does.
        masks: one for each detection. With them, masks are compared and not boxes.
    """
    object_groups = group_indices(dataset.objects["image"])
    for image, detection_indices in group_indices(detections["image"]).items():
        if image not in object_groups:
            continue
        objects = dataset.get_objects(image)
        truth = _convert_to_xywh(objects["box"]) if masks is None else [_encode_mask(dataset, row) for row in objects]
        is_crowd = (objects["crowd"] & crowds_by_area).astype(np.uint8)
        for start in range(0, len(detection_indices), CHUNK_SIZE):
            chunk = detection_indices[start : start + CHUNK_SIZE]
            shapes = _convert_to_xywh(detections["box"][chunk]) if masks is None else [masks[row] for row in chunk]
            is_same_class = detections["label"][chunk, None] == objects["label"]
            yield chunk, object_groups[image], mask_utils.iou(shapes, truth, is_crowd) * is_same_class


def find_overlapping_pairs(
    dataset: Dataset, detections: NDArray[Any], min_overlap: float, masks: Sequence[RLE] | None = None
) -> NDArray[Any]:
    """Return a `PAIR` for each detection and object of one class whose COCO overlap is at least `min_overlap`."""
    parts = [np.empty(0, PAIR)]
    for detection_indices, object_indices, overlaps in iterate_overlaps(dataset, detections, True, masks):
        rows, columns = np.nonzero(overlaps >= min_overlap)
        pairs = np.empty(len(rows), PAIR)
        pairs["detection"] = detection_indices[rows]
        pairs["object"] = object_indices[columns]
        pairs["overlap"] = overlaps[rows, columns]
        parts.append(pairs)
    return np.concatenate(parts)


def compute_ignored_overlap(dataset: Dataset, detections: NDArray[Any], crowds: bool = True) -> NDArray[np.float64]:
    """Return the largest fraction of each detection in an ignored region or, with `crowds`, a crowd of its class."""
    fractions = np.zeros(len(detections))
    crowd_objects = dataset.objects[dataset.objects["crowd"] & crowds]
    images = np.union1d(dataset.ignored_regions["image"], crowd_objects["image"]).tolist()
    detection_groups = group_indices(detections["image"]) if images else {}
    for image in detection_groups.keys() & images:
        indices = detection_groups[image]
        objects = dataset.get_objects(image)
        objects = objects[objects["crowd"] & crowds]
        regions = _convert_to_xywh(np.concatenate([objects["box"], dataset.get_ignored_boxes(image)]))
        inside = mask_utils.iou(_convert_to_xywh(detections["box"][indices]), regions, np.ones(len(regions), np.uint8))
        inside[:, : len(objects)] *= detections["label"][indices, None] == objects["label"]
        fractions[indices] = inside.max(axis=1)
    return fractions


def _convert_to_xywh(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _encode_mask(dataset: Dataset, row: np.void) -> RLE:
    """Return the mask of one object. A crowd without a segmentation fills its box."""
    width, height = dataset.sizes[row["image"]].tolist()
    shape = dataset.decode_segmentation(row["segmentation"]) if row["segmentation"] else None
    if isinstance(shape, dict):
        return mask_utils.frPyObjects(shape, height, width) if isinstance(shape["counts"], list) else shape
    polygons = [polygon for polygon in shape or () if len(polygon) >= 6]
    return mask_utils.merge(mask_utils.frPyObjects(polygons or _convert_to_xywh(row["box"][None]), height, width))
