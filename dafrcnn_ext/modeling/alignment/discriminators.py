"""The gradient reversal and the networks that tell the domains apart. Each outputs the logit of "target"."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .padding import pool_masked

DROPOUT = 0.5


class _ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * -ctx.strength, None


def reverse_gradient(x: Tensor, strength: float) -> Tensor:
    """The identity going forward; going back, it multiplies the gradient by `-strength`."""
    return _ReverseGradient.apply(x, strength)


class PixelDiscriminator(nn.Module):
    """1x1 convolutions that classify each location alone: DA-Faster's image level and SW's local level."""

    def __init__(self, in_channels: int, dims: Sequence[int]) -> None:
        super().__init__()
        widths = [in_channels, *dims]
        self.context_dim = widths[-1]
        self.hidden = nn.Sequential()
        for width_in, width_out in pairwise(widths):
            self.hidden.extend([nn.Conv2d(width_in, width_out, 1), nn.ReLU(inplace=True)])
        self.logit = nn.Conv2d(widths[-1], 1, 1)

    def compute_context(self, feature: Tensor, mask: Tensor) -> Tensor:
        """The pooled last hidden layer, (N, context_dim)."""
        return pool_masked(self.hidden(feature), mask)

    def forward(self, feature: Tensor) -> Tensor:
        """(N, C, H, W) to logits (N, 1, H, W)."""
        return self.logit(self.hidden(feature))


class GlobalDiscriminator(nn.Module):
    """Stride-2 3x3 convolutions, a pool and a linear layer that classify a whole image: SW's global level.

    The paper has batch norms here and runs one image at a time. In a joint batch they would let each image's
    answer depend on the other domain's images and on the padding, so each location's channels are normalized instead.
    """

    def __init__(self, in_channels: int, dims: Sequence[int]) -> None:
        super().__init__()
        widths = [in_channels, *dims]
        self.context_dim = widths[-1]
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, stride=2, padding=1, bias=False) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in dims)
        self.logit = nn.Linear(widths[-1], 1)

    def compute_context(self, feature: Tensor, mask: Tensor) -> Tensor:
        """The pooled last hidden layer, (N, context_dim)."""
        for conv, norm in zip(self.convs, self.norms, strict=True):
            feature = norm(conv(feature * mask).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            feature = F.dropout(F.relu(feature), DROPOUT, self.training)
            mask = mask[:, :, ::2, ::2]
        return pool_masked(feature, mask)

    def forward(self, feature: Tensor, mask: Tensor) -> Tensor:
        """(N, C, H, W), valid where `mask` (N, 1, H, W) is true, to logits (N,)."""
        return self.logit(self.compute_context(feature, mask)).squeeze(1)


class InstanceDiscriminator(nn.Module):
    """Fully connected layers that classify each region by the box head's features."""

    def __init__(self, in_features: int, dims: Sequence[int]) -> None:
        super().__init__()
        widths = [in_features, *dims]
        self.hidden = nn.Sequential()
        for width_in, width_out in pairwise(widths):
            self.hidden.extend([nn.Linear(width_in, width_out), nn.ReLU(inplace=True), nn.Dropout(DROPOUT)])
        self.logit = nn.Linear(widths[-1], 1)

    def forward(self, features: Tensor) -> Tensor:
        """(R, D) to logits (R,)."""
        return self.logit(self.hidden(features)).squeeze(1)
