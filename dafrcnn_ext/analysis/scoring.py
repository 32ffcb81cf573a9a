"""Score a run, or any detector's detections, on a labelled dataset."""

import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.evaluation import inference_on_dataset
from numpy.typing import NDArray

from ..checkpoint import load_detector
from ..data import Dataset, build_da_test_loader
from ..evaluation import Matches, build_evaluator, score_detections, summarize_scores
from ..inference import Predictor
from ..modeling.precision import build_autocast

# The names of the experiments whose scores bound the domain gap.
BASELINE = "source-only"
ORACLE = "oracle"
# More directories than this are the dataset's layout, such as one per image, and not its sites.
MAX_SUBDIRECTORY_COUNT = 50


@dataclass(frozen=True)
class Evaluation:
    """One detector's result on one test set."""

    spec: str
    metric: str
    scores: dict[str, Any]  # as `summarize_scores` gives them
    matches: Matches | None  # None if a run saved none
    dataset: Dataset | None = None  # None unless `matches.detections` index it

    @property
    def has_detections(self) -> bool:
        """Whether the detections and their dataset are both at hand."""
        return self.dataset is not None and self.matches is not None and self.matches.detections is not None

    def get_detections(self) -> tuple[Dataset, NDArray[Any]]:
        """The dataset and all detections on it. Needs `has_detections`."""
        assert self.dataset is not None and self.matches and self.matches.detections is not None
        return self.dataset, self.matches.detections


def evaluate_run(cfg: CfgNode, dataset: Dataset) -> Evaluation:
    """Run the detector of the opened run `cfg` on a test set of its classes, and score its boxes and any masks.

    Without masks, the detections are `predict`'s, so that a threshold found on them holds there.
    """
    if not (cfg.MODEL.MASK_ON and dataset.has_all_masks()):
        return evaluate_detections(dataset, Predictor(cfg).detect_dataset(dataset), cfg.TEST.METRIC)
    model = load_detector(cfg)
    evaluator = build_evaluator(cfg, dataset)
    with build_autocast(cfg):
        results = inference_on_dataset(model, build_da_test_loader(cfg, dataset), evaluator)
    return Evaluation(dataset.origin, cfg.TEST.METRIC, summarize_scores(results), evaluator.get_matches(), dataset)


def evaluate_detections(dataset: Dataset, detections: NDArray[Any], metric: str) -> Evaluation:
    """Score all of `detections`, however many an image has."""
    scores = _score_all_detections(dataset, detections, metric)
    return Evaluation(dataset.origin, metric, scores, Matches.from_detections(dataset, detections), dataset)


def score_subdirectories(dataset: Dataset, detections: NDArray[Any], metric: str) -> dict[str, dict[str, Any]]:
    """The scores of each directory directly below the one that holds all images. Empty if there is only one.

    A directory without objects has only its "image_count".
    """
    directories = [os.path.dirname(os.path.abspath(dataset.path(index))) for index in range(len(dataset))]  # noqa: PTH100, PTH120
    root = os.path.commonpath(directories)
    image_indices = defaultdict(list)
    for index, directory in enumerate(directories):
        image_indices[os.path.relpath(directory, root).partition(os.sep)[0]].append(index)
    if not 1 < len(image_indices) <= MAX_SUBDIRECTORY_COUNT:
        return {}
    results = {}
    for name, indices in sorted(image_indices.items()):
        subset = dataset.select(indices)
        selected = detections[np.isin(detections["image"], indices)]
        selected["image"] = np.searchsorted(indices, selected["image"])
        has_objects = not (subset.objects["crowd"] | subset.objects["difficult"]).all()
        scores = _score_all_detections(subset, selected, metric) if has_objects else {}
        results[name] = {"image_count": len(indices), **scores}
    return results


def _score_all_detections(dataset: Dataset, detections: NDArray[Any], metric: str) -> dict[str, Any]:
    max_detections = int(np.bincount(detections["image"], minlength=1).max(initial=1))
    return summarize_scores(score_detections(dataset, detections, metric, max_detections))
