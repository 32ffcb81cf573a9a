"""The head of image-level categorical regularization (ICR): which classes occur in an image."""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor, nn

from ..ignored_regions import get_ignored_classes
from .padding import pool_masked


class ImageClassifier(nn.Module):
    """A global average pool and one logit per class. There is no background class."""

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.logits = nn.Conv2d(in_channels, num_classes, 1)

    def forward(self, feature: Tensor, mask: Tensor) -> Tensor:
        """(N, C, H, W), valid where `mask` (N, 1, H, W) is true, to logits (N, K)."""
        return self.logits(pool_masked(feature, mask)[:, :, None, None]).flatten(1)


def get_class_presence(instances: Sequence[Instances], num_classes: int) -> Tensor:
    """(N, K), true where image n has a box of class k."""
    classes = torch.arange(num_classes, device=instances[0].gt_classes.device)
    return torch.stack([(image.gt_classes[:, None] == classes).any(dim=0) for image in instances])


def get_known_classes(present: Tensor, ignored_regions: Sequence[Instances]) -> Tensor:
    """(N, K), false where image n has no box of class k but an ignored region that may hold one."""
    is_ignored = [get_ignored_classes(regions, present.shape[1]).any(dim=0) for regions in ignored_regions]
    return present | ~torch.stack(is_ignored)
