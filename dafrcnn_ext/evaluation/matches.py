"""Which detections matched an object at IoU 0.5: enough for curves and error bars, without the model or the data."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..data import Dataset
from ..files import write_atomically
from .overlaps import compute_ignored_overlap
from .voc import find_nearest_objects, match_detections


@dataclass(frozen=True)
class Matches:
    """The counted detections by falling score, and the number of objects. The field names are the file's keys."""

    image: NDArray[np.int32]
    label: NDArray[np.int32]
    hit: NDArray[np.bool_]
    objects: NDArray[np.int32]  # (images, classes)
    digest: str  # of the ground truth's boxes: two runs with the same one were scored on the same set
    classes: tuple[str, ...] = ()  # empty if the file has none
    detections: NDArray[Any] | None = None  # every `DETECTION` by falling score, counted or not

    @classmethod
    def from_detections(cls, dataset: Dataset, detections: NDArray[Any]) -> Self:
        """Match `detections` with the objects of `dataset`."""
        detections = detections[np.argsort(-detections["score"], kind="stable")]
        nearest, overlap = find_nearest_objects(dataset, detections)
        ignored_overlap = compute_ignored_overlap(dataset, detections)
        is_hit, is_counted = match_detections(dataset, nearest, overlap, 0.5, ignored_overlap)
        expected = dataset.objects[~(dataset.objects["difficult"] | dataset.objects["crowd"])]
        counts = np.zeros((len(dataset), len(dataset.classes)), np.int32)
        np.add.at(counts, (expected["image"], expected["label"]), 1)
        digest = hashlib.sha256(expected["image"].tobytes() + expected["box"].round(1).tobytes()).hexdigest()
        counted = detections[is_counted]
        return cls(counted["image"], counted["label"], is_hit[is_counted], counts, digest, dataset.classes, detections)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as file:
            fields: dict[str, Any] = dict(file)
        fields["digest"] = str(fields["digest"])
        fields["classes"] = tuple(map(str, fields.get("classes", ())))
        return cls(**fields)

    def save(self, path: Path) -> None:
        with write_atomically(path) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **{name: value for name, value in vars(self).items() if value is not None})

    def compute_curve(self, label: int, weights: NDArray | None = None) -> tuple[NDArray, NDArray]:
        """Return one class's recall and interpolated precision at each hit. Image n counts `weights[n]` times."""
        weights = np.ones(len(self.objects)) if weights is None else weights
        is_selected = self.label == label
        counts = weights[self.image[is_selected]]
        is_hit = self.hit[is_selected]
        hit_counts = np.cumsum(counts[is_hit])
        precision = hit_counts / np.cumsum(counts)[is_hit].clip(1)
        return hit_counts / max(1, weights @ self.objects[:, label]), np.maximum.accumulate(precision[::-1])[::-1]

    def compute_ap50(self, weights: NDArray) -> float:
        """Return the area under the curves, from 0 to 100, averaged over the classes that have objects."""
        curves = (self.compute_curve(label, weights) for label in np.flatnonzero(weights @ self.objects).tolist())
        return 100 * float(np.mean([np.diff(recall, prepend=0) @ precision for recall, precision in curves] or 0))
