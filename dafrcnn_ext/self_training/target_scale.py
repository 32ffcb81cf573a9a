"""Measure, without labels, how much to enlarge the target so that its objects have the source's size.

`fit_tile_size` finds the order of magnitude, and `measure_scale_factor` refines the scale of images that stay whole.
Both compare the detections' sizes with MODEL.OBJECT_SIZES.
"""

from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from torchvision.ops import batched_nms

from ..data import Dataset, read_image
from ..data.fitting import compute_resize_scales
from ..data.transforms.resize import get_tile_size
from ..evaluation.tiled_detection import build_tiler, choose_tile_sizes, find_searched_images, log_tile_sizes
from ..tiling import AUTOMATIC
from ..tiling.scale_search import MIN_OBJECT_COUNT, MIN_SCORE, compute_ideal_scales
from .views import FUSED_DETECTION, View, detect_in_views, fuse_detections

VIEWS = [View(2 ** (step / 2), is_flipped=step % 2 == 1) for step in range(-2, 3)]
# A smaller change is within the scale jitter, and within the sampling error of the measurement.
MIN_FACTOR = 1.3
# A few images can be a quarter off, so an estimate from them stands only if it is within this factor of 1.
MAX_UNCONFIRMED_FACTOR = 1.1
SCALE_IMAGE_COUNTS = (6, 32)
MAX_FACTOR = 3.0
MAX_SEARCHED_IMAGE_COUNT = 16


def fit_tile_size(cfg: CfgNode, model: Any, dataset: Dataset) -> CfgNode:
    """A copy of `cfg` with the INPUT.TILE_SIZE_TEST that serves most of the area of `dataset`.

    It is `cfg` itself if that has a tile size, or if no image needs a search.
    """
    settings = cfg.INPUT
    tiler = build_tiler(cfg, model)
    if settings.TILE_SIZE_TEST != AUTOMATIC or not len(find_searched_images(tiler, dataset)):
        return cfg
    sample = dataset.sample(MAX_SEARCHED_IMAGE_COUNT)
    tile_sizes = choose_tile_sizes(tiler, sample, AUTOMATIC, settings.PIXEL_MAPPING)
    for index in np.flatnonzero(tile_sizes == AUTOMATIC).tolist():
        tile_sizes[index] = tiler.choose_tile_size(read_image(sample.path(index), "RGB", settings.PIXEL_MAPPING))
    tile_size = int(np.quantile(tile_sizes, 0.5, weights=sample.sizes.prod(1), method="inverted_cdf"))
    log_tile_sizes(dataset.origin, Counter({tile_size: len(dataset)}), was_searched=True)
    fitted = cfg.clone()
    fitted.INPUT.update(TILE_SIZE_TEST=tile_size)
    return fitted


def measure_scale_factor(cfg: CfgNode, model: Any, dataset: Dataset, image_count: int) -> float:
    """The factor on the test scale that gives the objects of `dataset` the source's size, or 1 for a small change.

    About `image_count` images may show that no change is needed. Anything else is measured on the most that
    SCALE_IMAGE_COUNTS allows.
    """
    min_count, max_count = (min(count, len(dataset)) for count in SCALE_IMAGE_COUNTS)
    for count in sorted({min(max(image_count, min_count), max_count), max_count}):
        sample = dataset.sample(count)
        factor = estimate_scale_factor(cfg, sample, detect_across_scales(cfg, model, sample))
        if factor and 1 / MAX_UNCONFIRMED_FACTOR <= factor <= MAX_UNCONFIRMED_FACTOR:
            break
    return factor if factor and not 1 / MIN_FACTOR < factor < MIN_FACTOR else 1.0


def detect_across_scales(cfg: CfgNode, model: Any, dataset: Dataset) -> NDArray[Any]:
    """The objects that two neighbouring scales of `VIEWS` both find, each once.

    A detector prefers the size that it was trained on, so one scale's detections would understate a change of size.
    Tiled images give none: their tile size has been measured by the same sizes.
    """
    detections = [np.empty(0, FUSED_DETECTION)]
    for views in () if get_tile_size(cfg) else detect_in_views(cfg, model, dataset, VIEWS):
        agreed = np.concatenate([fuse_detections(*pair) for pair in pairwise(views)])
        agreed = agreed[agreed["min_score"] >= MIN_SCORE]
        boxes, scores, labels = (torch.from_numpy(agreed[key].copy()) for key in ("box", "score", "label"))
        detections.append(agreed[batched_nms(boxes, scores, labels, 0.3).numpy()])
    return np.concatenate(detections)


def estimate_scale_factor(cfg: CfgNode, dataset: Dataset, detections: NDArray[Any]) -> float | None:
    """The factor on the test scale that gives `detections` their MODEL.OBJECT_SIZES. None if they are few.

    It is the median over the classes with MIN_OBJECT_COUNT detections, or over all detections if there is no such
    class. Many false detections of one class would otherwise resize the objects of every other.
    """
    scales = compute_resize_scales(cfg, dataset.sizes)[detections["image"], 0]
    ratios = compute_ideal_scales(detections, cfg.MODEL.OBJECT_SIZES) / scales
    labels = detections["label"][ratios > 0]
    log_ratios = np.log(ratios[ratios > 0])
    if len(log_ratios) < MIN_OBJECT_COUNT:
        return None
    frequent_labels = np.flatnonzero(np.bincount(labels) >= MIN_OBJECT_COUNT)
    class_medians = [np.median(log_ratios[labels == label]) for label in frequent_labels]
    return float(np.exp(np.median(class_medians or log_ratios)).clip(1 / MAX_FACTOR, MAX_FACTOR))
