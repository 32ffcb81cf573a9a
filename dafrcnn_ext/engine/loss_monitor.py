"""Log the losses and count the skipped steps, with one read from the device in each logging period."""

import logging
import math
from collections import Counter
from typing import Any, NamedTuple

import torch
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor

logger = logging.getLogger(__name__)

LOG_PERIOD = 20
# float16's loss scale starts at 2^16 and halves with each skipped step, so it has time to settle.
MAX_CONSECUTIVE_SKIPS = 20
# A run that ends on this many has diverged too: a settled loss scale overflows for a step or two.
MAX_FINAL_SKIPS = 5


class DivergenceError(FloatingPointError):
    """Too many steps were not finite. The message names the losses and the images."""

    def __init__(self, message: str, first_step: int) -> None:
        super().__init__(message)
        self.first_step = first_step  # of the last consecutive skipped steps


class _StepRecord(NamedTuple):
    step: int
    loss_names: list[str]
    files: list[str]


class LossMonitor:
    """Holds each step's losses on the device. The counts are those of the last `flush`."""

    def __init__(self, max_iter: int, is_loss_scaled: bool) -> None:
        self.max_iter = max_iter
        self.is_loss_scaled = is_loss_scaled
        self.skip_count = 0
        self.consecutive_skip_count = 0
        self._records: list[_StepRecord] = []
        self._values: list[Tensor] = []
        self._last_fault = ""

    def record_step(self, step: int, losses: dict[str, Tensor], is_skipped: Tensor, files: list[str]) -> None:
        """Queue a step, and flush at the logging period and after the last step."""
        self._records.append(_StepRecord(step, list(losses), files))
        self._values.append(torch.stack([is_skipped, *losses.values()]))
        if (step + 1) % LOG_PERIOD == 0 or step + 1 == self.max_iter:
            self.flush()

    def flush(self) -> None:
        """Put the queued steps into the event storage, or raise `DivergenceError`. Every process must call it."""
        if not self._records:
            return
        values = torch.cat(self._values).cpu().split(list(map(len, self._values)))
        queued = [(record, row.tolist()) for record, row in zip(self._records, values, strict=True)]
        self._records = []
        self._values = []
        storage = get_event_storage()
        current_step = storage.iter
        for ranks in zip(*comm.all_gather(queued), strict=True):
            record, (is_skipped, *_) = ranks[0]
            losses = [dict(zip(each.loss_names, row[1:], strict=True)) for each, row in ranks]
            storage.iter = record.step
            if is_skipped:
                self._count_skip(record.step, losses, [each.files for each, _ in ranks])
            else:
                self.consecutive_skip_count = 0
                sums = Counter[str]()
                for rank_losses in losses:
                    sums.update(rank_losses)
                means = {name: value / len(losses) for name, value in sums.items()}
                storage.put_scalars(total_loss=sum(means.values()), **means)
            storage.put_scalar("skipped_steps", self.skip_count, smoothing_hint=False)
            self._check_divergence(record.step + 1)
        storage.iter = current_step

    def state_dict(self) -> dict[str, Any]:
        return {"skip_count": self.skip_count, "consecutive_skip_count": self.consecutive_skip_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skip_count = state["skip_count"]
        self.consecutive_skip_count = state["consecutive_skip_count"]

    def _count_skip(self, step: int, losses: list[dict[str, float]], files: list[list[str]]) -> None:
        self.skip_count += 1
        self.consecutive_skip_count += 1
        faults = [[name for name, value in each.items() if not math.isfinite(value)] for each in losses]
        names = ", ".join(dict.fromkeys(name for each in faults for name in each))
        suspects = [file for each, fault in zip(files, faults, strict=True) if fault or not names for file in each]
        self._last_fault = f"{names or 'the gradient'} on {', '.join(dict.fromkeys(suspects))}"
        if self.consecutive_skip_count == 1 and (names or not self.is_loss_scaled):
            logger.warning(f"Step {step} was skipped: it is not finite in {self._last_fault}.")

    def _check_divergence(self, step_count: int) -> None:
        is_last = step_count == self.max_iter
        if self.consecutive_skip_count >= (min(MAX_FINAL_SKIPS, step_count) if is_last else MAX_CONSECUTIVE_SKIPS):
            extent = f"{self.consecutive_skip_count} consecutive steps"
        elif is_last and not self.is_loss_scaled and 2 * self.skip_count > step_count:
            extent = f"{self.skip_count} of {step_count} steps"
        else:
            return
        fault = f", the last in {self._last_fault}" if self._last_fault else ""
        raise DivergenceError(
            f"Training diverged: {extent} were not finite{fault}.", step_count - self.consecutive_skip_count
        )
