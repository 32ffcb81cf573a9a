import math

import pytest
import torch
from pytest import approx

from dafrcnn_ext.modeling import losses, reverse_gradient
from dafrcnn_ext.modeling.alignment.icr import get_class_presence

from .conftest import make_image_input

BOTH = torch.tensor([False, True])


def compute_logits(probabilities):
    return torch.tensor(probabilities).logit()


def test_reversal_keeps_the_value_and_negates_the_gradient():
    x = torch.tensor([2.0], requires_grad=True)
    y = reverse_gradient(x, 0.1)
    y.backward()
    assert (y.item(), x.grad.item()) == (2, approx(-0.1))


def test_local_loss():
    assert losses.local_loss(torch.zeros(2, 1, 3, 3), BOTH).item() == approx(0.25)
    assert losses.local_loss(compute_logits([0.2, 0.6]), BOTH).item() == approx((0.2**2 + 0.4**2) / 2)


def test_focal_loss():
    assert losses.focal_loss(torch.zeros(2), BOTH, 5).item() == approx(0.021661, abs=1e-6)
    assert losses.focal_loss(torch.zeros(2), BOTH, 0).item() == approx(math.log(2))
    expected = -(0.2**2 * math.log(0.8) + 0.4**2 * math.log(0.6)) / 2
    assert losses.focal_loss(compute_logits([0.2, 0.6]), BOTH, 2).item() == approx(expected)


def test_icr_loss_and_its_labels():
    images = [make_image_input(boxes=[[0.0, 0, 9, 9]] * 2, classes=(2, 2)), make_image_input(boxes=[])]
    present = get_class_presence([image["instances"] for image in images], 3)
    assert present.tolist() == [[False, False, True], [False] * 3]
    assert losses.icr_loss(torch.zeros(2, 3), present).item() == approx(math.log(2))


def test_ccr_weighs_only_foreground_target_regions():
    foreground = [0.05, 0.9, 0.05]
    background = [0.05, 0.05, 0.9]
    class_logits = torch.tensor([foreground, background, foreground]).log().requires_grad_()
    weights = losses.ccr_weights(class_logits, compute_logits([[0.7, 0.2]] * 3), torch.tensor([True, True, False]))
    assert weights.tolist() == approx([2.013753, 1, 1])
    assert not weights.requires_grad


def test_ccr_weighs_a_disagreement_in_either_direction():
    class_logits = torch.tensor([[0.6, 0.4]] * 2).log()
    weights = losses.ccr_weights(class_logits, compute_logits([[0.3], [0.9]]), torch.tensor([True, True]))
    assert weights.tolist() == approx([math.exp(0.3)] * 2)


def test_weights_scale_each_regions_domain_loss():
    loss = losses.domain_cross_entropy(torch.zeros(2), BOTH, weights=torch.tensor([1.0, 3.0]))
    assert loss.item() == approx(2 * math.log(2))


def test_icr_rewards_the_classes_that_are_present():
    loss = losses.icr_loss(compute_logits([[0.8, 0.3]]), torch.tensor([[True, False]]))
    assert loss.item() == approx(-(math.log(0.8) + math.log(0.7)) / 2)


def test_consistency():
    assert losses.consistency_loss(torch.tensor([0.8, 0.8]), compute_logits([0.6, 0.8]), BOTH).item() == approx(0.02)


def test_each_domain_weighs_half_however_many_regions_it_has():
    logits = compute_logits([0.2, 0.6, 0.6, 0.6])
    is_target = torch.tensor([False, True, True, True])
    assert losses.domain_cross_entropy(logits, is_target).item() == approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert losses.domain_accuracy(torch.ones(4), is_target).item() == 0.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sign", [1, -1])
def test_saturated_half_precision_logits_give_finite_float32_losses(dtype, sign):
    logits = torch.tensor([200.0 * sign, -200.0 * sign], dtype=dtype, requires_grad=True)
    for loss in (
        losses.domain_cross_entropy(logits, BOTH),
        losses.local_loss(logits, BOTH),
        losses.focal_loss(logits, BOTH, 5),
        losses.focal_loss(logits, BOTH, 0.5),
        losses.consistency_loss(torch.zeros(2), logits, BOTH),
        losses.icr_loss(logits, BOTH),
    ):
        assert loss.dtype == torch.float32
        assert loss.isfinite()
        assert torch.autograd.grad(loss, logits)[0].isfinite().all()
