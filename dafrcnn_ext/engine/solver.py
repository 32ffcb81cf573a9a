"""The optimizer."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from detectron2.solver.build import maybe_add_gradient_clipping
from torch import Tensor, nn

from ..modeling import get_bottom_up, list_low_level_parameters
from .muon import Muon

# Muon's cost is cubic in a matrix's shorter side. Beyond this one, it would rival the cost of the backward pass.
MAX_MUON_SIDE = 256
# The modules whose outputs are scores or coordinates, and the training-only heads. Muon is for hidden layers.
_ADAMW_MODULE_NAMES = {"objectness_logits", "anchor_deltas", "box_predictor", "predictor", "alignment"}


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """SOLVER.OPTIMIZER, with their own rates for the trunk and for the training-only heads."""
    solver = cfg.SOLVER
    groups = []
    grouped = set[nn.Parameter]()
    for module, selected, factor in _list_lr_factors(cfg, model):
        ungrouped = selected - grouped
        for group in get_default_optimizer_params(
            module,
            base_lr=solver.BASE_LR * factor,
            weight_decay=solver.WEIGHT_DECAY,
            weight_decay_norm=solver.WEIGHT_DECAY_NORM,
            bias_lr_factor=solver.BIAS_LR_FACTOR,
            weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
        ):
            if parameters := [parameter for parameter in group["params"] if parameter in ungrouped]:
                groups.append(group | {"params": parameters})
                grouped.update(parameters)
    if solver.OPTIMIZER == "Muon":
        matrices = _find_hidden_matrices(model, len(cfg.MODEL.PIXEL_MEAN))
        return maybe_add_gradient_clipping(cfg, Muon)(_split_groups(groups, matrices))
    if solver.OPTIMIZER == "AdamW":
        return maybe_add_gradient_clipping(cfg, torch.optim.AdamW)(groups, fused=True)
    sgd_class = maybe_add_gradient_clipping(cfg, torch.optim.SGD)
    optimizer = sgd_class(groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True)
    if solver.MOMENTUM:  # fused SGD leaves its buffers uninitialized if it skips its first step
        optimizer.state.update({parameter: {"momentum_buffer": torch.zeros_like(parameter)} for parameter in grouped})
    return optimizer


def _find_hidden_matrices(model: nn.Module, channel_count: int) -> set[Tensor]:
    """The weights of hidden linear and ungrouped convolution layers. One with `channel_count` inputs reads pixels."""
    return {
        module.weight
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1))
        and _ADAMW_MODULE_NAMES.isdisjoint(name.split("."))
        and module.weight.shape[1] != channel_count
        and min(len(module.weight), module.weight[0].numel()) <= MAX_MUON_SIDE
    }


def _split_groups(groups: list[dict[str, Any]], matrices: set[Tensor]) -> list[dict[str, Any]]:
    """`groups`, with the parameters that are among `matrices` in groups of their own for Muon."""
    return [
        group | {"params": parameters, "orthogonalize": is_matrix}
        for group in groups
        for is_matrix in (False, True)
        if (parameters := [parameter for parameter in group["params"] if (parameter in matrices) == is_matrix])
    ]


def _list_lr_factors(cfg: CfgNode, model: nn.Module) -> list[tuple[nn.Module, set[nn.Parameter], float]]:
    """Modules, which of their parameters, and those parameters' multiple of SOLVER.BASE_LR. The first entry wins.

    A checkpoint stores the optimizer's state by position, so this order is part of the run format.
    """
    trunk = get_bottom_up(model.backbone)
    factors = []
    if cfg.DA.LOCAL.ENABLED:
        low_level = set(list_low_level_parameters(cfg, model.backbone))
        factors = [(stage, low_level, cfg.SOLVER.TRUNK_LR_FACTOR * cfg.DA.LOCAL.LR_BOOST) for stage in trunk.children()]
    everything = set(model.parameters())
    factors.append((trunk, everything, cfg.SOLVER.TRUNK_LR_FACTOR))
    if hasattr(model, "alignment"):
        factors.append((model.alignment, everything, cfg.DA.LR_FACTOR))
    return [*factors, (model, everything, 1.0)]
