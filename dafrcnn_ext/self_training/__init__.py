"""The EMA teacher, pseudo-labels, the label-free score and the stages of self-training."""

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from torch import nn

from ..config import is_self_training_enabled
from .ema import EMATeacherHook
from .labelling import SelfTrainingHook
from .model_selection import ModelSelectionHook

__all__ = ["EMATeacherHook", "ModelSelectionHook", "SelfTrainingHook", "build_self_training_hooks"]


def build_self_training_hooks(cfg: CfgNode, detector: nn.Module) -> list[HookBase]:
    """The hooks that the TEACHER keys ask for, in the order in which they must run."""
    if not cfg.TEACHER.ENABLED:
        return []
    teacher = EMATeacherHook(cfg, detector)
    if not is_self_training_enabled(cfg):
        return [teacher]
    return [teacher, SelfTrainingHook(cfg, teacher), ModelSelectionHook(cfg, teacher)]
