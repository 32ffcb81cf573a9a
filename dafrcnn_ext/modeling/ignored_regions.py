"""Regions that give no negatives: crowds, uncertain pseudo-labels, and images that leave a class unlabelled.

They are `Instances` with "gt_boxes" and "gt_classes". An object of that class may lie anywhere in the box. A negative
class index stands for every class.
"""

from collections.abc import Sequence

import torch
from detectron2.structures import Boxes, Instances, pairwise_ioa
from torch import Tensor

# A proposal with an IoU of 0.5 with an object has at least that fraction of its area in the object's box.
MIN_PROPOSAL_COVERAGE = 0.5


def get_ignored_classes(regions: Instances, class_count: int) -> Tensor:
    """(M, K), true where region m may hold an object of class k."""
    classes = regions.gt_classes[:, None]
    return (classes < 0) | (classes == torch.arange(class_count, device=classes.device))


def find_covered_boxes(regions: Instances, boxes: Boxes, min_coverage: float) -> Tensor:
    """(M, R), true where region m covers at least the fraction `min_coverage` of box r."""
    return pairwise_ioa(regions.gt_boxes, boxes) >= min_coverage


def merge_ignored_logits(logits: Tensor, proposals: Sequence[Instances], regions: Sequence[Instances]) -> Tensor:
    """`logits` (R, K + 1) with each background proposal's ignored classes merged into its background logit.

    The cross-entropy of such a proposal becomes -log(p(background) + the sum of p(k) over its ignored classes k). It
    is still a negative for every other class.
    """
    class_count = logits.shape[1] - 1
    masks = []
    for image_proposals, image_regions in zip(proposals, regions, strict=True):
        is_covered = find_covered_boxes(image_regions, image_proposals.proposal_boxes, MIN_PROPOSAL_COVERAGE)
        is_ignored = is_covered.T.float() @ get_ignored_classes(image_regions, class_count).float() > 0
        masks.append(is_ignored & (image_proposals.gt_classes == class_count)[:, None])
    is_ignored = torch.cat(masks)
    foreground, background = logits.split([class_count, 1], dim=1)
    lowest = torch.finfo(logits.dtype).min
    merged = torch.cat([foreground.masked_fill(~is_ignored, lowest), background], dim=1).logsumexp(1, keepdim=True)
    return torch.cat([foreground.masked_fill(is_ignored, lowest), merged], dim=1)
