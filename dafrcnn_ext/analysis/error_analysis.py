"""What lies behind an AP: each class's operating point, the confusions, and the scores of each subdirectory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data import Dataset
from .detection_errors import Outcomes, classify_detections, compute_confusion_matrix
from .operating_points import ThresholdCurve, compute_threshold_curve
from .probe import CONFIDENT_SCORE
from .scoring import score_subdirectories


@dataclass(frozen=True)
class ErrorAnalysis:
    """One detector on one labelled dataset. `outcomes` and `confusion_matrix` count only detections above threshold."""

    dataset: Dataset
    curves: dict[str, ThresholdCurve]
    operating_points: dict[str, dict[str, Any]]
    outcomes: Outcomes
    confusion_matrix: NDArray[np.int64]
    subdirectories: dict[str, dict[str, Any]]

    def summarize(self) -> dict[str, Any]:
        """The entries that `evaluate` adds to its result."""
        return {
            "operating_points": self.operating_points,
            "confusion_matrix": {"classes": list(self.dataset.classes), "counts": self.confusion_matrix.tolist()},
            "subdirectories": self.subdirectories,
        }


def compute_threshold_curves(dataset: Dataset, detections: NDArray[Any]) -> dict[str, ThresholdCurve]:
    """The curve of each class of `dataset`."""
    outcomes = classify_detections(dataset, detections)
    return {name: compute_threshold_curve(outcomes, label) for label, name in enumerate(dataset.classes)}


def analyse_errors(
    dataset: Dataset, detections: NDArray[Any], metric: str, thresholds: Mapping[str, float] | None = None
) -> ErrorAnalysis:
    """The analysis at `thresholds`, a minimum score by class name. The default is CONFIDENT_SCORE."""
    min_scores = {name: (thresholds or {}).get(name, CONFIDENT_SCORE) for name in dataset.classes}
    curves = compute_threshold_curves(dataset, detections)
    is_kept = detections["score"] >= np.array(list(min_scores.values()))[detections["label"]]
    outcomes = classify_detections(dataset, detections[is_kept])
    return ErrorAnalysis(
        dataset=dataset,
        curves=curves,
        operating_points={name: curve.get_operating_point(min_scores[name]) for name, curve in curves.items()},
        outcomes=outcomes,
        confusion_matrix=compute_confusion_matrix(dataset, outcomes),
        subdirectories=score_subdirectories(dataset, detections, metric),
    )
