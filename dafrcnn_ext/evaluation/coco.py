"""COCO's average precision. It equals pycocotools', whose cost grows with images times classes and not with boxes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as mask_utils

from ..data import Dataset
from .overlaps import RLE, compute_ignored_overlap, find_overlapping_pairs, group_indices

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
# Areas in pixels, with both ends included: all, small, medium and large.
AREA_RANGES = np.array([[0, np.inf], [0, 32**2], [32**2, 96**2], [96**2, np.inf]])
# The outcome of a detection. 0 is a false positive.
TRUE_POSITIVE = 1
IGNORED = 2


def compute_coco_ap(
    dataset: Dataset, detections: NDArray[Any], max_detections: int = 100, masks: Sequence[RLE] | None = None
) -> NDArray[np.float64]:
    """Return AP from 0 to 1 by area range, IoU threshold and class, (4, 10, K). NaN where there is no object.

    Crowds and difficult objects need not be found. A detection of one, or in an ignored region, is not counted.

    Args:
        max_detections: how many detections count per image and class.
        masks: one for each detection, for mask AP.
    """
    order = _rank_detections(dataset, detections, max_detections)
    detections = detections[order]
    masks = None if masks is None else [masks[index] for index in order]
    objects = dataset.objects
    is_ignored = _is_outside_ranges(dataset.compute_areas(objects)) | (objects["crowd"] | objects["difficult"])[:, None]
    areas = np.array([mask_utils.area(mask) for mask in masks]) if masks else dataset.compute_areas(detections)

    is_in_region = compute_ignored_overlap(dataset, detections, crowds=False)[:, None] >= IOU_THRESHOLDS
    outcomes = (_is_outside_ranges(areas)[:, :, None] | is_in_region[:, None]) * np.int8(IGNORED)
    _match_greedily(dataset, detections, masks, is_ignored, outcomes)

    ap = np.full((len(AREA_RANGES), len(IOU_THRESHOLDS), len(dataset.classes)), np.nan)
    detection_groups = group_indices(detections["label"])
    for label, object_indices in group_indices(objects["label"]).items():
        class_outcomes = outcomes[detection_groups.get(label, [])]
        for area_index, object_count in enumerate((~is_ignored[object_indices]).sum(axis=0)):
            if object_count:
                ap[area_index, :, label] = [_compute_ap(row, object_count) for row in class_outcomes[:, area_index].T]
    return ap


def _rank_detections(dataset: Dataset, detections: NDArray[Any], max_detections: int) -> NDArray[np.intp]:
    """Return the indices of the detections that count, by falling score and then, as in pycocotools, by image id."""
    by_id = sorted(range(len(dataset)), key=lambda index: (isinstance(dataset.ids[index], str), dataset.ids[index]))
    order = np.lexsort([np.argsort(by_id)[detections["image"]], -detections["score"]])
    return order[_rank_within_groups(detections[order]) < max_detections]


def _rank_within_groups(detections: NDArray[Any]) -> NDArray[np.intp]:
    """Return how many earlier rows have the same image and class as each row."""
    keys = detections["image"].astype(np.int64) << 32 | detections["label"]
    order = np.argsort(keys, kind="stable")
    ranks = np.empty(len(keys), np.intp)
    ranks[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return ranks


def _is_outside_ranges(areas: NDArray[Any]) -> NDArray[np.bool_]:
    return (areas[:, None] < AREA_RANGES[:, 0]) | (areas[:, None] > AREA_RANGES[:, 1])


def _match_greedily(
    dataset: Dataset,
    detections: NDArray[Any],
    masks: Sequence[RLE] | None,
    is_ignored: NDArray[np.bool_],
    outcomes: NDArray[np.int8],
) -> None:
    """Write the outcome of each matched detection into `outcomes` (D, 4, 10), given `is_ignored` (G, 4).

    In order of score, a detection takes the free object that it overlaps most, and an ignored one only if there is no
    other. Round n handles the nth detection of every image and class at once, since those share no object.
    """
    pairs = find_overlapping_pairs(dataset, detections, IOU_THRESHOLDS[0], masks)
    pairs = pairs[np.lexsort([pairs["object"], pairs["overlap"], pairs["detection"]])]
    candidates, candidate_indices = np.unique(pairs["detection"], return_inverse=True)
    is_single_use = ~(dataset.objects["crowd"] | dataset.objects["difficult"])
    is_taken = np.zeros((len(dataset.objects), *outcomes.shape[1:]), bool)
    for pair_indices in group_indices(_rank_within_groups(detections[candidates])[candidate_indices]).values():
        batch = pairs[pair_indices]
        is_available = (batch["overlap"][:, None, None] >= IOU_THRESHOLDS) & ~is_taken[batch["object"]]
        priorities = (np.arange(len(batch))[:, None] + len(batch) * ~is_ignored[batch["object"]]).astype(np.int32)
        starts = np.unique(batch["detection"], return_index=True)[1]
        best = np.maximum.reduceat(np.where(is_available, priorities[:, :, None], -1), starts)
        for area_index in range(len(AREA_RANGES)):
            rows, threshold_indices = np.nonzero(best[:, area_index] >= 0)
            is_regular, chosen = np.divmod(best[rows, area_index, threshold_indices], len(batch))
            matched_objects = batch["object"][chosen]
            is_taken[matched_objects, area_index, threshold_indices] = is_single_use[matched_objects]
            outcomes[batch["detection"][chosen], area_index, threshold_indices] = np.where(
                is_regular, TRUE_POSITIVE, IGNORED
            )


def _compute_ap(outcomes: NDArray[np.int8], object_count: int) -> float:
    """Return the mean of the interpolated precision at `RECALL_THRESHOLDS`, for outcomes in order of score."""
    hit_ranks = np.flatnonzero(outcomes[outcomes != IGNORED] == TRUE_POSITIVE) + 1
    hit_counts = np.arange(1, len(hit_ranks) + 1)
    precision = np.maximum.accumulate(np.append(hit_counts / hit_ranks, 0)[::-1])[::-1]
    return float(precision[np.searchsorted(hit_counts / object_count, RECALL_THRESHOLDS)].mean())
