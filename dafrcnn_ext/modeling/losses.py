"""The alignment and regularization losses, as pure functions.

Each takes logits and computes in float32, so that half precision cannot saturate it. A logit is that of "this is
the target domain"; `is_target` holds the true domain of each row.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def average_over_domains(values: Tensor, is_target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Half the mean over the source rows of `values` (N, ...) plus half the mean over the target rows.

    Only entries in `mask` count. Neither domain gains weight by having larger images or more regions.
    """
    target = _expand_rows(is_target, values)
    members = torch.stack([~target, target])
    if mask is not None:
        members = members & mask
    return ((values * members).flatten(1).sum(1) / members.flatten(1).sum(1).clamp(min=1)).mean()


def domain_cross_entropy(
    logits: Tensor, is_target: Tensor, mask: Tensor | None = None, weights: Tensor | float = 1.0
) -> Tensor:
    """-log p, with p the probability of the true domain: the image and instance losses of DA-Faster.

    Chen et al., "Domain Adaptive Faster R-CNN for Object Detection in the Wild", CVPR 2018.
    """
    return average_over_domains(-F.logsigmoid(_compute_margin(logits, is_target)) * weights, is_target, mask)


def consistency_loss(image_probability: Tensor, region_logits: Tensor, region_is_target: Tensor) -> Tensor:
    """The mean squared difference between each region's domain probability and that of its image. All are (R,)."""
    return average_over_domains((image_probability - region_logits.float().sigmoid()).square(), region_is_target)


def local_loss(logits: Tensor, is_target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Strong alignment: (mean D(source)^2 + mean (1 - D(target))^2) / 2, with D the sigmoid of the logits.

    Saito et al., "Strong-Weak Distribution Alignment for Adaptive Object Detection", CVPR 2019.
    """
    return average_over_domains((-_compute_margin(logits, is_target)).sigmoid().square(), is_target, mask)


def focal_loss(logits: Tensor, is_target: Tensor, gamma: float) -> Tensor:
    """Weak alignment: -(1 - p)^gamma log p, which leaves alone the images that are easy to tell apart."""
    margin = _compute_margin(logits, is_target)
    return average_over_domains(-(gamma * F.logsigmoid(-margin)).exp() * F.logsigmoid(margin), is_target)


def icr_loss(logits: Tensor, present: Tensor, is_known: Tensor | None = None) -> Tensor:
    """Binary cross-entropy against "class c occurs in this image", averaged over images and classes (N, K).

    An entry that is false in `is_known` contributes 0.

    Xu et al., "Exploring Categorical Regularization for Domain Adaptive Object Detection", CVPR 2020.
    """
    weights = None if is_known is None else is_known.float()
    return F.binary_cross_entropy_with_logits(logits.float(), present.float(), weights)


@torch.no_grad()
def ccr_weights(class_logits: Tensor, image_logits: Tensor, is_target: Tensor) -> Tensor:
    """exp(|p(c) - y(c)|) for each target region whose most probable class c is not background; 1 for the others.

    Args:
        class_logits: (R, K + 1) from the box head, background last. p is their softmax.
        image_logits: (R, K), the ICR logits of each region's image. y is their sigmoid.
        is_target: (R,).
    """
    probability, best = class_logits.float().softmax(dim=1).max(dim=1)
    background = image_logits.shape[1]
    in_image = image_logits.float().sigmoid().gather(1, best.clamp(max=background - 1)[:, None]).squeeze(1)
    return torch.where(is_target & (best != background), (probability - in_image).abs().exp(), 1.0)


@torch.no_grad()
def domain_accuracy(logits: Tensor, is_target: Tensor, mask: Tensor | None = None) -> Tensor:
    """The fraction of correct predictions, averaged over the two domains: 0.5 is chance."""
    return average_over_domains(((logits > 0) == _expand_rows(is_target, logits)).float(), is_target, mask)


def _expand_rows(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.dim() - 1)).expand_as(like)


def _compute_margin(logits: Tensor, is_target: Tensor) -> Tensor:
    """The logit of the true domain."""
    return torch.where(_expand_rows(is_target, logits), logits, -logits).float()
