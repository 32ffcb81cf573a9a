"""The trainer, its step, hooks and solver."""

from .distributed import join_process_group, relaunch_with_torchrun
from .solver import build_optimizer
from .trainer import DATrainer

__all__ = ["DATrainer", "build_optimizer", "join_process_group", "relaunch_with_torchrun"]
