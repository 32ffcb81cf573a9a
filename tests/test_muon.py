import copy

import pytest
import torch
from detectron2.modeling import build_model
from torch import nn

from dafrcnn_ext import build_optimizer
from dafrcnn_ext.engine.muon import UPDATE_RMS, Muon, orthogonalize_matrix


@pytest.mark.parametrize("shape", [(24, 100), (100, 24), (24, 24)])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e6])
def test_orthogonalization_keeps_the_singular_vectors_and_equalizes_the_values(shape, scale):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=generator), full_matrices=False)
    matrix = left @ torch.diag(scale * torch.logspace(-2, 0, 24)) @ right
    core = left.T @ orthogonalize_matrix(matrix) @ right.T
    assert core.diagonal().min() > 0.65
    assert core.diagonal().max() < 1.25
    torch.testing.assert_close(core, torch.diag(core.diagonal()), atol=0.01, rtol=0)


@pytest.mark.parametrize("rank", [0, 1, 5])
def test_orthogonalization_adds_no_direction_to_a_matrix_of_low_rank(rank):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(256, rank, generator=generator) @ torch.randn(rank, 900, generator=generator)
    values = torch.linalg.svdvals(orthogonalize_matrix(matrix))
    assert (values > 0.01).sum() == rank
    assert values.max() < 1.25


def apply_random_gradients(optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape, generator=generator))
    optimizer.step()


def test_other_groups_follow_adamw():
    parameters = [nn.Parameter(torch.ones(5, 7)) for _ in range(2)]
    for optimizer_class, parameter in zip((Muon, torch.optim.AdamW), parameters, strict=True):
        optimizer = optimizer_class([{"params": [parameter]}], lr=0.01, weight_decay=0.3)
        for seed in range(4):
            apply_random_gradients(optimizer, seed)
    torch.testing.assert_close(*parameters)


def test_a_kernel_has_the_same_update_in_either_memory_format():
    kernels = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        kernels.append(nn.Parameter(torch.zeros(16, 8, 3, 3).contiguous(memory_format=memory_format)))
        apply_random_gradients(Muon([{"params": kernels[-1:], "orthogonalize": True}], lr=0.1), 0)
    torch.testing.assert_close(*kernels)
    assert kernels[0].square().mean().sqrt().item() == pytest.approx(0.1 * UPDATE_RMS, rel=0.2)


def test_a_restored_state_gives_the_same_next_step():
    def build_muon(layer):
        return Muon([{"params": [layer.weight], "orthogonalize": True}, {"params": [layer.bias]}], weight_decay=0.1)

    layer = nn.Linear(6, 4)
    optimizer = build_muon(layer)
    apply_random_gradients(optimizer, 0)
    restored_layer = copy.deepcopy(layer)
    restored_optimizer = build_muon(restored_layer)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    apply_random_gradients(optimizer, 1)
    apply_random_gradients(restored_optimizer, 1)
    torch.testing.assert_close(layer.state_dict(), restored_layer.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("head_width", "has_muon_head"), [(256, True), (320, False)])
def test_only_small_hidden_matrices_are_orthogonalized(head_width, has_muon_head, run_config):
    settings = {"SOLVER.OPTIMIZER": "Muon", "MODEL.ROI_BOX_HEAD.FC_DIM": head_width, "MODEL.ROI_HEADS.NUM_CLASSES": 3}
    cfg = run_config("sw-icr-ccr", settings=settings)
    model = build_model(cfg)
    names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
    groups = build_optimizer(cfg, model).param_groups
    assert sorted(names[parameter] for group in groups for parameter in group["params"]) == sorted(names.values())
    selected = {names[parameter] for group in groups if group["orthogonalize"] for parameter in group["params"]}
    assert {"backbone.fpn_output3.weight", "proposal_generator.rpn_head.conv.weight"} <= selected
    assert ("roi_heads.box_head.fc2.weight" in selected) == has_muon_head
    excluded_parts = ("bias", "norm", "stem", "conv_dw", "alignment", "predictor", "objectness", "deltas")
    assert not [name for name in selected if any(part in name for part in excluded_parts)]
