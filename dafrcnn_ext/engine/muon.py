"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is orthogonalized."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTUM = 0.9
# The root mean square of an orthogonal update over the learning rate. AdamW's is near it, so both take the same rate.
UPDATE_RMS = 0.3
# Each iteration maps a singular value s to s * (a + b * s**2 + c * s**4).
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_ITERATION_COUNT = 5


class Muon(torch.optim.Optimizer):
    """Muon for the parameter groups that have `"orthogonalize": True`, and AdamW for the others.

    `torch.optim.Muon` takes no convolution kernels, and computes in bfloat16, which many CPUs only emulate. As in
    PyTorch's fused optimizers, a `found_inf` of 1 skips a step with no transfer to the host.
    """

    found_inf: Tensor | None = None

    def __init__(self, params: Iterable[dict[str, Any]], lr: float = 1e-3, weight_decay: float = 0.0) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "orthogonalize": False, "fused": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError(f"Muon takes no closure; got {closure}.")
        for group in self.param_groups:
            update = self._update_by_muon if group["orthogonalize"] else self._update_by_adamw
            gradients = {parameter: parameter.grad for parameter in group["params"] if parameter.grad is not None}
            update(gradients, group["lr"], group["weight_decay"])

    def _update_by_muon(self, gradients: dict[Tensor, Tensor], lr: float, weight_decay: float) -> None:
        for parameter, gradient in gradients.items():
            state = self.state[parameter]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            is_applied = gradient.new_ones(()) if self.found_inf is None else 1 - self.found_inf
            gradient = gradient.where(is_applied.bool(), 0)
            momentum = state["momentum_buffer"].lerp_(gradient, (1 - MOMENTUM) * is_applied)
            update = orthogonalize_matrix(gradient.lerp(momentum, MOMENTUM).flatten(1))  # Nesterov's form
            step_size = lr * UPDATE_RMS * max(update.shape) ** 0.5
            parameter.mul_(1 - lr * weight_decay * is_applied)
            parameter.addcmul_(update.reshape(parameter.shape), is_applied, value=-step_size)

    def _update_by_adamw(self, gradients: dict[Tensor, Tensor], lr: float, weight_decay: float) -> None:
        states = [self.state[parameter] for parameter in gradients]
        for parameter, state in zip(gradients, states, strict=True):
            if not state:
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
                state["step"] = torch.zeros((), device=parameter.device)
        adamw(
            params=list(gradients),
            grads=list(gradients.values()),
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=MOMENTUM,
            beta2=0.999,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """`matrix` with its singular vectors, and with each singular value above 1/500 of its norm moved to about 1.

    The Newton-Schulz iteration runs on the smaller Gram matrix, so only two products involve the longer side.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    gram = matrix @ matrix.T
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        factors.append(factor)
    return torch.linalg.multi_dot([*reversed(factors), matrix])
