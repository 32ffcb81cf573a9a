"""The interface for a user's own loss between the domains."""

from typing import NamedTuple

from detectron2.structures import Instances
from detectron2.utils.registry import Registry
from torch import Tensor

from ..roi_heads import Regions

DOMAIN_LOSS_REGISTRY = Registry("DOMAIN_LOSS")
DOMAIN_LOSS_REGISTRY.__doc__ = """Losses that DA.CUSTOM_LOSSES names.

Each is an `nn.Module` built as `Loss(cfg, shapes)`, with the `ShapeSpec` of "low", "high" and "regions". It is called
with `DomainFeatures`, and returns a dict of named scalar losses.
"""


class DomainFeatures(NamedTuple):
    """One training batch of N images, the source's first."""

    low: Tensor  # (N, C, H, W): the backbone's map DA.EARLY_FEATURE
    low_mask: Tensor  # (N, 1, H, W): false on padding
    high: Tensor  # the map DA.LAST_FEATURE
    high_mask: Tensor
    is_target: Tensor  # (N,)
    regions: Regions
    ground_truth: list[Instances]  # of the source images
