"""Precision, recall and F1 of each class as functions of the score threshold, and the threshold that meets a goal."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .detection_errors import Outcomes

# Keeps no detection, since scores are probabilities.
MAX_THRESHOLD = 1.0


@dataclass(frozen=True)
class ThresholdCurve:
    """One class's counts among the detections that score at least each of `scores`, which are distinct and descend."""

    scores: NDArray[np.float64]
    true_positive_counts: NDArray[np.int64]
    detection_counts: NDArray[np.int64]
    object_count: int

    @property
    def precision(self) -> NDArray[np.float64]:
        return self.true_positive_counts / self.detection_counts

    @property
    def recall(self) -> NDArray[np.float64]:
        return self.true_positive_counts / max(1, self.object_count)

    @property
    def f1(self) -> NDArray[np.float64]:
        return 2 * self.true_positive_counts / (self.detection_counts + self.object_count)

    def get_operating_point(self, threshold: float) -> dict[str, Any]:
        """The counts and rates at `threshold`. A rate whose denominator is 0 is None."""
        index = np.count_nonzero(self.scores >= threshold) - 1
        hit_count = int(self.true_positive_counts[index]) if index >= 0 else 0
        detection_count = int(self.detection_counts[index]) if index >= 0 else 0
        return {
            "threshold": threshold,
            "precision": hit_count / detection_count if detection_count else None,
            "recall": hit_count / self.object_count if self.object_count else None,
            "F1": 2 * hit_count / (detection_count + self.object_count) if self.object_count else None,
            "true_positives": hit_count,
            "false_positives": detection_count - hit_count,
            "false_negatives": self.object_count - hit_count,
        }

    def find_precision_threshold(self, precision: float) -> float:
        """The threshold with the highest recall at `precision` or more; MAX_THRESHOLD if none reaches it."""
        return self._find_best_threshold(np.where(self.precision >= precision, self.recall, 0))

    def find_recall_threshold(self, recall: float) -> float:
        """The highest threshold with `recall` or more; if none reaches it, the highest with the best recall."""
        return self._find_best_threshold(np.minimum(self.recall, recall))

    def find_f1_threshold(self) -> float:
        """The threshold with the highest F1."""
        return self._find_best_threshold(self.f1)

    def _find_best_threshold(self, objective: NDArray[np.float64]) -> float:
        """Half-way down to the next score, so that rounding on another device changes no decision."""
        if not objective.any():
            return MAX_THRESHOLD
        index = int(objective.argmax())
        next_score = self.scores[index + 1] if index + 1 < len(self.scores) else 0.99 * self.scores[index]
        return float((self.scores[index] + next_score) / 2)


def compute_threshold_curve(outcomes: Outcomes, label: int) -> ThresholdCurve:
    """The curve of class `label`, from the outcomes of all of a model's detections."""
    hits, false_positives, misses = (rows[rows["label"] == label] for rows in outcomes)
    negated_scores, groups = np.unique(-np.append(hits["score"], false_positives["score"]), return_inverse=True)
    return ThresholdCurve(
        scores=-negated_scores,
        true_positive_counts=np.bincount(groups[: len(hits)], minlength=len(negated_scores)).cumsum(),
        detection_counts=np.bincount(groups, minlength=len(negated_scores)).cumsum(),
        object_count=len(hits) + len(misses),
    )
