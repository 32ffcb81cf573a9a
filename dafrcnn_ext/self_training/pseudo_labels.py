"""Turn the teacher's detections on target images into labels and ignored regions."""

from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm
from numpy.typing import NDArray

from ..data import Dataset
from ..data.dataset import OBJECT, sort_by_image
from ..data.sampling import PseudoLabels
from .views import FUSED_DETECTION, View, detect_in_views, fuse_detections

VIEWS = (View(), View(scale=1.25, is_flipped=True))
REFERENCE_FRACTION = 0.2
# Each score is compared with the limits after a uniform offset of up to this multiple of the reference score.
SCORE_JITTER = 0.15


def generate_fused_detections(cfg: CfgNode, model: Any, dataset: Dataset) -> NDArray[Any]:
    """The detections in `dataset`, fused over `VIEWS`. The processes divide the images, and each gets the whole."""
    indices = np.arange(comm.get_rank(), len(dataset), comm.get_world_size())
    views = detect_in_views(cfg, model, dataset.select(indices.tolist()), VIEWS)
    detections = np.concatenate([np.empty(0, FUSED_DETECTION), *(fuse_detections(*pair) for pair in views)])
    detections["image"] = indices[detections["image"]]
    return sort_by_image(np.concatenate(comm.all_gather(detections)))


def select_pseudo_labels(cfg: CfgNode, dataset: Dataset, detections: NDArray[Any], scale_factor: float) -> PseudoLabels:
    """Divide `detections` in `dataset` into objects, ignored regions and hard negatives, by their fused scores.

    Both limits are relative to the class's reference score, because self-training inflates the scores of a class's
    errors too. A class whose reference score is below TEACHER.THRESHOLD is not learnt yet, and is left unlabelled.
    The jitter makes a detection near a limit fall on either side of it in different images and rounds. Under fixed
    limits, the errors just above one would never be corrected, and the objects just below it would be forgotten.
    """
    scores = detections["score"]
    labels = detections["label"]
    references = np.array([_compute_reference_score(scores[labels == k]) for k in range(len(cfg.MODEL.CLASS_NAMES))])
    is_learnt = references >= cfg.TEACHER.THRESHOLD
    ratios = scores / references[labels]
    jittered = ratios + np.random.default_rng(len(scores)).uniform(-SCORE_JITTER, SCORE_JITTER, len(scores))
    positive_limits = np.maximum(cfg.TEACHER.POSITIVE_RATIO, cfg.TEACHER.THRESHOLD / references[labels])
    is_confident = is_learnt[labels] & (jittered >= positive_limits)
    is_kept = is_confident | (jittered >= cfg.TEACHER.DOUBT)
    background_limit = cfg.TEACHER.DOUBT - SCORE_JITTER
    is_hard_negative = ~is_kept & is_learnt[labels] & (background_limit / 2 <= ratios) & (ratios < background_limit)
    objects = np.zeros(len(detections), OBJECT)
    objects[["image", "label", "box"]] = detections[["image", "label", "box"]]
    objects["crowd"] = ~is_confident
    return PseudoLabels(
        dataset=replace(dataset, classes=tuple(cfg.MODEL.CLASS_NAMES), objects=objects[is_kept]),
        unlabelled_classes=np.flatnonzero(~is_learnt).tolist(),
        hard_negatives=detections[is_hard_negative],
        scale_factor=scale_factor,
    )


def _compute_reference_score(scores: NDArray) -> float:
    """The score above which a class's best detections hold REFERENCE_FRACTION of the sum of its squared `scores`."""
    if not len(scores):
        return 0.0
    return float(np.quantile(scores, 1 - REFERENCE_FRACTION, weights=scores**2, method="inverted_cdf"))
