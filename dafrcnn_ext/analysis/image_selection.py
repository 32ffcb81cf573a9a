"""Choose the images whose labels would teach a detector the most.

The choice is greedy k-medoids: each image brings the target's images closest to a chosen one, so frequent scenes and
their look-alikes come first. Among images that do so about equally, those with the classes that the choice lacks win.
Uncertainty or the number of objects alone would choose outliers.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.spatial.distance import cdist

from ..data.appearance import compute_appearance
from ..data.io.video import MIN_DIFFERENCE, THUMBNAIL_SIDE
from ..inference.predictor import ImageResult

# Detections below this score do not count as possible objects.
MIN_SCORE = 0.1
# Images whose thumbnails correlate more than this are chosen together only if no other image is left.
MAX_CORRELATION = 0.9
LAYOUT_SIDE = 16
# Distances are measured from at most this many images, so that memory stays linear in the number of candidates.
MAX_REFERENCE_COUNT = 500
# A class counts as having this many objects from the start. The fewer, the more its first object is worth.
PRIOR_COUNT = 0.5
# The weight of covering the classes, against 1 for covering the scenes.
CLASS_WEIGHT = 0.3


class ImageSummary(NamedTuple):
    """What the selection needs of one image."""

    detections: NDArray[Any]
    appearance: NDArray[np.float64]
    thumbnail: NDArray[np.uint8]  # (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)


def summarize_images(results: Iterable[ImageResult]) -> list[ImageSummary]:
    """A summary of a few kilobytes for each of `results`."""
    return [
        ImageSummary(
            result.detections[result.detections["score"] >= MIN_SCORE],
            compute_appearance(result.pixels),
            np.asarray(cv2.resize(result.pixels, (THUMBNAIL_SIDE,) * 2, interpolation=cv2.INTER_AREA), np.uint8),
        )
        for result in results
    ]


def choose_images(summaries: list[ImageSummary], image_count: int, labelled_count: int = 0) -> list[int]:
    """The indices of `image_count` of `summaries`, the most useful first; fewer if only near-duplicates are left.

    Args:
        labelled_count: how many of the first summaries are of images that have labels. They count as chosen already.
    """
    counts = _count_expected_objects(summaries)
    layouts = np.array([_compute_layout(summary.thumbnail) for summary in summaries])
    distances = _compute_distances(layouts, np.array([summary.appearance for summary in summaries]))
    nearest_distances = distances.max(axis=0)
    covered = np.zeros(counts.shape[1])
    is_available = np.ones(len(summaries), bool)
    is_distinct = is_available.copy()
    chosen: list[int] = []
    while len(chosen) < labelled_count or (len(chosen) < labelled_count + image_count and is_available.any()):
        index = len(chosen)
        if index >= labelled_count:
            candidates = np.flatnonzero(is_available & is_distinct if is_distinct[is_available].any() else is_available)
            scene_gains = (nearest_distances - distances[candidates]).clip(min=0).sum(axis=1)
            class_gains = counts[candidates]
            class_gains.data = np.log1p(class_gains.data / (PRIOR_COUNT + covered[class_gains.indices]))
            gains = _normalize(scene_gains, np.max) + CLASS_WEIGHT * _normalize(class_gains.sum(axis=1), np.max)
            index = int(candidates[gains.argmax()])
        chosen.append(index)
        covered += counts[[index]].toarray()[0]
        nearest_distances = np.minimum(nearest_distances, distances[index])
        thumbnail = summaries[index].thumbnail
        is_available &= [cv2.norm(thumbnail, other.thumbnail, cv2.NORM_INF) >= MIN_DIFFERENCE for other in summaries]
        is_distinct &= layouts @ layouts[index] <= MAX_CORRELATION
    return chosen[labelled_count:]


def _count_expected_objects(summaries: list[ImageSummary]) -> sparse.csr_array:
    """(N, K): the sum of each image's squared scores by class. The square discounts the many weak errors."""
    detections = np.concatenate([summary.detections for summary in summaries])
    images = np.repeat(np.arange(len(summaries)), [len(summary.detections) for summary in summaries])
    shape = (len(summaries), detections["label"].max(initial=0) + 1)
    return sparse.csr_array((detections["score"] ** 2, (images, detections["label"])), shape)


def _compute_distances(*descriptors: NDArray) -> NDArray[np.float64]:
    """(N, R): from each image to each reference image. Each of `descriptors`, (N, D), has an equal part in the mean."""
    stride = len(descriptors[0]) // MAX_REFERENCE_COUNT + 1
    return np.sum([_normalize(cdist(rows, rows[::stride]), np.mean) for rows in descriptors], axis=0)


def _normalize(values: NDArray, statistic: Callable[[NDArray], Any]) -> NDArray:
    return values / (statistic(values) or 1)


def _compute_layout(thumbnail: NDArray[np.uint8]) -> NDArray[np.float32]:
    """A unit vector whose dot product with another is the correlation of two images' coarse brightness."""
    gray = cv2.resize(thumbnail, (LAYOUT_SIDE,) * 2, interpolation=cv2.INTER_AREA).mean(axis=2, dtype=np.float32)
    centred = gray.ravel() - gray.mean()
    return centred / max(np.linalg.norm(centred), 1e-6)
