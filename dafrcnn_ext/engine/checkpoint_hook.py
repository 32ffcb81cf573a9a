"""When checkpoints are written: periodically, at the end, and on SIGINT or SIGTERM."""

import logging
import signal
import threading
from types import FrameType
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import distributed

from ..data.loader import STOP_SIGNALS
from .distributed import TIMEOUT

logger = logging.getLogger(__name__)


class CheckpointHook(HookBase):
    """Runs in every process: a signal to any one of them stops all after the same step."""

    def __init__(self, period: int, max_to_keep: int) -> None:
        self.period = period
        self.max_to_keep = max_to_keep
        self._received_signal = 0
        self._previous_handlers: dict[int, Any] = {}

    def before_train(self) -> None:
        # A group on the CPU, so that asking for a signal does not wait for the GPU.
        self._group = distributed.new_group(backend="gloo", timeout=TIMEOUT) if comm.get_world_size() > 1 else None
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {number: signal.signal(number, self._record_signal) for number in STOP_SIGNALS}

    def after_train(self) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if self._received_signal and self.trainer.iter >= self.trainer.max_iter:  # it came during a later hook
            signal.raise_signal(self._received_signal)

    def after_step(self) -> None:
        step_count = self.trainer.iter + 1
        is_last = step_count == self.trainer.max_iter
        if not (self._share_signal() or is_last or step_count % self.period == 0):
            return
        monitor = self.trainer.step.monitor
        monitor.flush()
        name = "model_final" if is_last else f"model_{self.trainer.iter:07d}"
        self.trainer.checkpointer.save(name, iteration=self.trainer.iter)
        # Weights whose steps are being skipped may be the cause, and must not displace earlier checkpoints.
        if not monitor.consecutive_skip_count:
            self.trainer.checkpointer.prune(self.max_to_keep)
        if number := self._share_signal():
            logger.warning(f"Stopped after step {step_count} of {self.trainer.max_iter}. Continue with --resume.")
            raise SystemExit(128 + number)

    def _record_signal(self, number: int, frame: FrameType | None) -> None:
        self._received_signal = number

    def _share_signal(self) -> int:
        """The signal that any process has received, or 0."""
        if self._group is None:
            return self._received_signal
        number = torch.tensor(self._received_signal)
        distributed.all_reduce(number, distributed.ReduceOp.MAX, self._group)
        return int(number)
