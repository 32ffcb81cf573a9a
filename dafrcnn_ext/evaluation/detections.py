"""A model's detections as one array, the counterpart of a dataset's objects."""

from typing import Any

import numpy as np
from detectron2.structures import Instances
from numpy.typing import NDArray

DETECTION = np.dtype([("image", "i4"), ("label", "i4"), ("box", "f8", 4), ("score", "f8")])


def convert_to_detections(instances: Instances, image: int) -> NDArray[Any]:
    """Return the predictions for the image with index `image`, as `DETECTION` rows."""
    instances = instances.to("cpu")
    detections = np.empty(len(instances), DETECTION)
    detections["image"] = image
    detections["label"] = instances.pred_classes.numpy()
    detections["box"] = instances.pred_boxes.tensor.numpy()
    detections["score"] = instances.scores.numpy()
    return detections
