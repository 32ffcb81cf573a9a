"""One training step: forward and backward in micro-batches, and an update unless the gradient is not finite."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.loader import Batch
from ..modeling.precision import build_autocast, compute_dtype
from .loss_monitor import LossMonitor


class DATrainStep(SimpleTrainer):
    """`SimpleTrainer` with mixed precision, gradient accumulation, and skipping of non-finite steps.

    A loss that is not finite in one process makes the averaged gradient so in all, and they all skip the update. The
    fused optimizer decides that on the device, so the host waits for no value until `monitor` is flushed.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        data_loader: Iterable[Batch],
        optimizer: torch.optim.Optimizer,
        after_backward: Callable[[], None],
    ) -> None:
        """
        Args:
            after_backward: called once in each step, with the whole batch's unscaled gradients in place.
        """
        super().__init__(model, data_loader, optimizer)
        self.cfg = cfg
        self.after_backward_callback = after_backward
        is_float16 = compute_dtype(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE) == torch.float16
        self.grad_scaler = torch.amp.GradScaler(torch.device(cfg.MODEL.DEVICE).type, enabled=is_float16)
        self.monitor = LossMonitor(cfg.SOLVER.MAX_ITER, is_loss_scaled=is_float16)
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def run_step(self) -> None:
        self._seed_generators()
        start = time.perf_counter()
        batch = next(self._data_loader_iter)
        get_event_storage().put_scalar("data_time", time.perf_counter() - start)

        self.optimizer.zero_grad()
        losses: dict[str, Tensor] = {}
        micro_batches = _split_batch(batch, self.cfg.SOLVER.ACCUMULATE)
        for index, micro_batch in enumerate(micro_batches, 1):
            defers_sync = index < len(micro_batches) and isinstance(self.model, DistributedDataParallel)
            with self.model.no_sync() if defers_sync else nullcontext():
                terms = {name: loss / len(micro_batches) for name, loss in self._compute_losses(micro_batch).items()}
                total = torch.stack(list(terms.values())).sum()
                # The factor is 1, or NaN for an infinite loss, whose own gradient may be finite.
                self.grad_scaler.scale(total * (1 + 0 * total.detach())).backward()
            for name, loss in terms.items():
                losses[name] = losses.get(name, 0) + loss.detach()
        self.grad_scaler.unscale_(self.optimizer)
        self.after_backward_callback()
        is_skipped = self._update_weights()
        self.monitor.record_step(self.iter, losses, is_skipped, [str(item.get("file_name")) for item in batch])

    def state_dict(self) -> dict[str, Any]:
        states = {"optimizer": self.optimizer.state_dict(), "grad_scaler": self.grad_scaler.state_dict()}
        return states | self.monitor.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        # A fused kernel needs the state in its parameter's memory format, which may be another on another device.
        for parameter, buffers in self.optimizer.state.items():
            for name, buffer in buffers.items():
                if isinstance(buffer, Tensor) and buffer.dim() > 1 and buffer.shape == parameter.shape:
                    buffers[name] = torch.empty_like(parameter).copy_(buffer)
        if state["grad_scaler"]:  # empty unless the run was in float16
            self.grad_scaler.load_state_dict(state["grad_scaler"])
        self.monitor.load_state_dict(state)

    def _seed_generators(self) -> None:
        """Make the step's sampling and dropout depend on its index alone, so that no random state needs saving."""
        seed = int(np.random.SeedSequence([self.cfg.SEED, comm.get_rank(), self.iter]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.parameters[0].is_cuda:
            torch.cuda.default_generators[self.parameters[0].device.index].manual_seed(seed)

    def _compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        try:
            with build_autocast(self.cfg):
                return self.model(batch)
        except FloatingPointError:
            # Detectron2's RPN raises this before any loss exists. The other processes wait for a gradient all the same.
            if isinstance(self.model, DistributedDataParallel) and self.model.require_backward_grad_sync:
                self.model.reducer.prepare_for_backward([])
            sums = [parameter.sum() for parameter in self.model.parameters() if parameter.requires_grad]
            return {"the RPN's output": math.nan * torch.stack(sums).sum()}

    def _update_weights(self) -> Tensor:
        """Step the optimizer if the gradient is finite. Returns whether it was not, as a float scalar on the device."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        found_inf = (~nn.utils.get_total_norm(gradients, foreach=True).isfinite()).float()
        if self.optimizer.defaults.get("fused"):
            self.optimizer.found_inf = found_inf
            self.optimizer.step()
            del self.optimizer.found_inf
        elif not found_inf:
            self.optimizer.step()
        self.grad_scaler.update()
        return found_inf


def _split_batch(batch: Batch, count: int) -> list[Batch]:
    """`batch` in `count` equal micro-batches, each with its share of either domain."""
    domains = [[item for item in batch if bool(item.get("is_target")) == is_target] for is_target in (False, True)]
    return [[item for items in domains for item in items[first::count]] for first in range(count)]
