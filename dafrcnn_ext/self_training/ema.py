"""The teacher: a running average of the detector's weights."""

import copy
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn


class EMATeacherHook(HookBase):
    """Keeps `model`, the average of the student over about the last TEACHER.MEMORY of the steps so far.

    After the last step the student takes the teacher's weights.
    """

    def __init__(self, cfg: CfgNode, student: nn.Module) -> None:
        self.memory = cfg.TEACHER.MEMORY
        self.student = student
        self.model: Any = copy.deepcopy(student).eval().requires_grad_(False)

    def before_train(self) -> None:
        if self.trainer.start_iter == 0:  # the student has its pretrained weights only now
            self.model.load_state_dict(self.student.state_dict())

    @torch.no_grad()
    def after_step(self) -> None:
        pairs = zip(self.model.parameters(), self.student.parameters(), strict=True)
        averages, parameters = zip(*(pair for pair in pairs if pair[1].requires_grad), strict=True)
        torch._foreach_lerp_(averages, parameters, 1 / max(1.0, self.memory * (self.trainer.iter + 1)))
        torch._foreach_copy_(list(self.model.buffers()), list(self.student.buffers()))
        if self.trainer.iter + 1 == self.trainer.max_iter:
            self.student.load_state_dict(self.model.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
