"""The Earth Mover's Distance between two domains' class means (Xu et al., CVPR 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from ..data.class_names import match_class_names


class ClassMeans:
    """The mean feature vector of each class, accumulated without keeping the samples."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.counts = np.zeros(len(classes), np.int64)
        self.sums: NDArray = np.zeros((len(classes), 0))
        self.norms = 0.0

    def add(self, features: NDArray, labels: NDArray) -> None:
        """Accumulate `features` (R, D), whose class indices are `labels` (R,)."""
        if not self.sums.size:
            self.sums = np.zeros((len(self.classes), features.shape[1]))
        np.add.at(self.sums, labels, features)
        np.add.at(self.counts, labels, 1)
        self.norms += float(np.linalg.norm(features, axis=1).sum())


@dataclass(frozen=True)
class Distance:
    """The EMD and its parts. The matrices have a row for each source class and a column for each target class."""

    emd: float
    normalized: float  # divided by the samples' mean feature norm, to compare models
    source_boxes: dict[str, int]
    target_boxes: dict[str, int]
    distances: NDArray[np.float64]
    flow: NDArray[np.float64]
    target_from_detections: bool = False

    @property
    def per_class(self) -> dict[str, float]:
        """For each class that both domains have, the distance between its two means."""
        columns = match_class_names(list(self.source_boxes), list(self.target_boxes))
        pairs = enumerate(zip(self.source_boxes, columns, strict=True))
        return {name: float(self.distances[row, column]) for row, (name, column) in pairs if column >= 0}

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "per_class": self.per_class,
            "distances": self.distances.tolist(),
            "flow": self.flow.tolist(),
        }


def compute_emd(source: ClassMeans, target: ClassMeans) -> Distance:
    """Each class weighs its share of its domain's samples, and the ground distance is L2. Neither may be empty."""
    import ot  # slow to import, and only this needs it

    sides = [(side, np.flatnonzero(side.counts).tolist()) for side in (source, target)]
    distances = cdist(*(side.sums[rows] / side.counts[rows, None] for side, rows in sides))
    source_shares, target_shares = (side.counts[rows] / side.counts.sum() for side, rows in sides)
    flow = ot.emd(source_shares, target_shares, distances, numItermax=10**7)
    emd = float((flow * distances).sum() / flow.sum())
    norm = (source.norms + target.norms) / float(source.counts.sum() + target.counts.sum())
    source_boxes, target_boxes = ({side.classes[row]: int(side.counts[row]) for row in rows} for side, rows in sides)
    return Distance(emd, emd / norm if norm else 0.0, source_boxes, target_boxes, distances, flow)
