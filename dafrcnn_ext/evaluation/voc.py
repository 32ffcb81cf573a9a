"""Pascal VOC's average precision, which the papers report."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data import Dataset
from .overlaps import compute_ignored_overlap, group_indices, iterate_overlaps

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


def compute_average_precision(hits: NDArray[np.bool_], object_count: int, eleven_points: bool = True) -> float:
    """Return the AP of detections sorted by score, of which `hits` matched one of `object_count` objects.

    VOC 2007 averages the best precision at recall 0, 0.1, ... 1; later years take the whole area under it.
    """
    hit_counts = np.cumsum(hits)
    precision = np.maximum.accumulate((hit_counts / np.arange(1, len(hits) + 1))[::-1])[::-1]
    if not eleven_points:
        return float(precision[hits].sum() / object_count)
    return float(np.append(precision, 0)[np.searchsorted(10 * hit_counts, np.arange(11) * object_count)].mean())


def compute_voc07_ap(dataset: Dataset, detections: NDArray[Any]) -> NDArray[np.float64]:
    """Return AP from 0 to 1 by IoU threshold and class, (10, K). NaN for a class with no objects.

    Crowds and difficult objects need not be found. A detection of one, or in an ignored region, is not counted.
    """
    detections = detections[np.argsort(-detections["score"], kind="stable")]
    nearest, overlap = find_nearest_objects(dataset, detections)
    ignored_overlap = compute_ignored_overlap(dataset, detections)
    is_ignored = dataset.objects["difficult"] | dataset.objects["crowd"]
    object_counts = np.bincount(dataset.objects["label"][~is_ignored], minlength=len(dataset.classes))
    detection_groups = group_indices(detections["label"])
    ap = np.full((len(IOU_THRESHOLDS), len(dataset.classes)), np.nan)
    for row, threshold in enumerate(IOU_THRESHOLDS):
        is_hit, is_counted = match_detections(dataset, nearest, overlap, threshold, ignored_overlap)
        for label in np.flatnonzero(object_counts).tolist():
            indices = detection_groups.get(label, np.empty(0, int))
            ap[row, label] = compute_average_precision(is_hit[indices][is_counted[indices]], object_counts[label])
    return ap


def match_detections(
    dataset: Dataset, nearest: NDArray, overlap: NDArray, threshold: float, ignored_overlap: NDArray | float = 0.0
) -> tuple[NDArray, NDArray]:
    """Return which detections are hits, and which are counted. They must be sorted by score.

    Args:
        nearest, overlap: from `find_nearest_objects`.
        ignored_overlap: from `compute_ignored_overlap`.
    """
    matched = np.flatnonzero(overlap >= threshold)
    is_hit = np.zeros(len(nearest), bool)
    is_hit[matched[np.unique(nearest[matched], return_index=True)[1]]] = True  # only an object's first detection
    is_counted = is_hit | (ignored_overlap < threshold)
    is_counted[matched] &= ~(dataset.objects["difficult"] | dataset.objects["crowd"])[nearest[matched]]
    return is_hit, is_counted


def find_nearest_objects(dataset: Dataset, detections: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return, for each detection, the index of the object of its class that it overlaps most, and their IoU."""
    nearest = np.zeros(len(detections), np.int64)
    overlap = np.zeros(len(detections))
    for detection_indices, object_indices, iou in iterate_overlaps(dataset, detections, crowds_by_area=False):
        nearest[detection_indices] = object_indices[iou.argmax(axis=1)]
        overlap[detection_indices] = iou.max(axis=1)
    return nearest, overlap
