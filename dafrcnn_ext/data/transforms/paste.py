"""Paste labelled objects onto another image, so that true objects are seen on the target's backgrounds."""

import numpy as np
import torch
from detectron2.structures import Boxes, Instances, pairwise_iou
from numpy.typing import NDArray

from .ground_truth import LabelledImage, translate_instances

MAX_CANDIDATE_COUNT = 6
MAX_PASTE_COUNT = 3
MAX_AREA_FRACTION = 0.25
# An object is not pasted if it overlaps a neighbour, which would be copied unlabelled, or would hide an object.
MAX_NEIGHBOUR_IOU = 0.05
MAX_OCCLUSION_IOU = 0.02


def paste_objects(source: LabelledImage, destination: LabelledImage) -> LabelledImage:
    """`destination` with some whole objects of `source`, which is no larger, at their own positions."""
    image = destination.image.copy()
    height, width = source.image.shape[:2]
    boxes = source.objects.gt_boxes
    occupied = destination.objects.gt_boxes
    indices: list[int] = []
    for index in np.random.permutation(len(boxes))[:MAX_CANDIDATE_COUNT].tolist():
        box = boxes[index]
        if (
            len(indices) < MAX_PASTE_COUNT
            and box.inside_box((height, width), -1).item()
            and box.area().item() <= MAX_AREA_FRACTION * image.shape[0] * image.shape[1]
            and (pairwise_iou(boxes, box) > MAX_NEIGHBOUR_IOU).sum() == 1
            and not (pairwise_iou(occupied, box) > MAX_OCCLUSION_IOU).any()
        ):
            _blend_box(source.image, image, box.tensor[0].numpy())
            indices.append(index)
            occupied = Boxes.cat([occupied, box])
    pasted = translate_instances(source.objects[torch.tensor(indices, dtype=torch.int64)], 0, 0, image.shape[:2])
    return LabelledImage(image, Instances.cat([destination.objects, pasted]), destination.ignored_regions)


def _blend_box(source: NDArray, destination: NDArray, box: NDArray) -> None:
    """Copy `box` with a feathered margin, moving its brightness a random way towards that of its new surroundings."""
    margin = np.random.uniform(2, 3 + 0.3 * np.sqrt((box[2:] - box[:2]).prod()))
    left, top = np.maximum(box[:2] - margin, 0).astype(int)
    right, bottom = np.minimum(box[2:] + margin + 1, source.shape[1::-1]).astype(int)
    alpha_x, alpha_y = (
        (1 + np.minimum(centres - low, high - centres) / margin).clip(0, 1)
        for centres, low, high in (
            (np.arange(left, right) + 0.5, *box[::2]),
            (np.arange(top, bottom) + 0.5, *box[1::2]),
        )
    )
    alpha = np.outer(alpha_y, alpha_x)[:, :, None]
    foreground = source[top:bottom, left:right].astype(np.float32)
    background = destination[top:bottom, left:right].astype(np.float32)
    offset = ((background - foreground) * (1 - alpha)).sum((0, 1)).mean() / max((1 - alpha).sum(), 1e-3)
    blended = (foreground + offset * np.random.random()) * alpha + background * (1 - alpha)
    destination[top:bottom, left:right] = blended.clip(0, 255)
