"""Which detections are true and false positives at IoU 0.5, which objects are missed, and which classes confused."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data import Dataset
from ..evaluation.voc import compute_ignored_overlap, find_nearest_objects, match_detections

IOU_THRESHOLD = 0.5


class Outcomes(NamedTuple):
    """Detections, highest score first, and objects. Ignored objects and their detections are in none of the three."""

    true_positives: NDArray[Any]
    false_positives: NDArray[Any]
    false_negatives: NDArray[Any]


def classify_detections(dataset: Dataset, detections: NDArray[Any]) -> Outcomes:
    """Match `detections` to the objects of `dataset`, within each class."""
    detections = detections[np.argsort(-detections["score"], kind="stable")]
    nearest, overlap = find_nearest_objects(dataset, detections)
    ignored_overlap = compute_ignored_overlap(dataset, detections)
    is_hit, is_counted = match_detections(dataset, nearest, overlap, IOU_THRESHOLD, ignored_overlap)
    is_missed = ~(dataset.objects["difficult"] | dataset.objects["crowd"])
    is_missed[nearest[is_hit]] = False
    return Outcomes(detections[is_hit & is_counted], detections[~is_hit & is_counted], dataset.objects[is_missed])


def compute_confusion_matrix(dataset: Dataset, outcomes: Outcomes) -> NDArray[np.int64]:
    """Counts of (true class, detected class), (K + 1, K + 1). The last row and column are the background.

    The diagonal holds the true positives. A false positive on a missed object of another class is a confusion.
    """
    true_positives, false_positives, false_negatives = outcomes
    background = len(dataset.classes)
    missed = replace(dataset, objects=_clear_labels(false_negatives))
    nearest, overlap = find_nearest_objects(missed, _clear_labels(false_positives))
    is_confused, _ = match_detections(missed, nearest, overlap, IOU_THRESHOLD)
    is_confused[is_confused] = false_negatives["label"][nearest[is_confused]] != false_positives["label"][is_confused]
    true_labels = np.full(len(false_positives), background)
    true_labels[is_confused] = false_negatives["label"][nearest[is_confused]]
    matrix = np.zeros((background + 1, background + 1), np.int64)
    np.add.at(matrix, (true_positives["label"], true_positives["label"]), 1)
    np.add.at(matrix, (true_labels, false_positives["label"]), 1)
    np.add.at(matrix[:, background], np.delete(false_negatives["label"], nearest[is_confused]), 1)
    return matrix


def select_worst_errors(outcomes: Outcomes, count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The `count` false positives with the highest scores and the `count` largest missed objects.

    The classes take turns, so that the most frequent one does not hide the others.
    """
    boxes = outcomes.false_negatives["box"]
    by_area = outcomes.false_negatives[np.argsort(-(boxes[:, 2:] - boxes[:, :2]).prod(axis=1), kind="stable")]
    return _interleave_classes(outcomes.false_positives)[:count], _interleave_classes(by_area)[:count]


def _interleave_classes(rows: NDArray[Any]) -> NDArray[Any]:
    ranks = np.zeros(len(rows), np.int64)
    for label in np.unique(rows["label"]):
        indices = np.flatnonzero(rows["label"] == label)
        ranks[indices] = np.arange(len(indices))
    return rows[np.argsort(ranks, kind="stable")]


def _clear_labels(rows: NDArray[Any]) -> NDArray[Any]:
    rows = rows.copy()
    rows["label"] = 0
    return rows
