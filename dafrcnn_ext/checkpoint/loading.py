"""Load the trained detector of a config."""

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from .checkpointer import DACheckpointer


def load_detector(cfg: CfgNode, resume: bool = False) -> nn.Module:
    """The model of `cfg` with its trained weights, ready for inference."""
    with torch.random.fork_rng([]):  # the initialization is overwritten, and must not advance the caller's generator
        model = build_model(cfg).eval()
    checkpointer = DACheckpointer(
        model, cfg.OUTPUT_DIR, class_names=cfg.MODEL.CLASS_NAMES, weights_classes=cfg.MODEL.WEIGHTS_CLASSES
    )
    resumed = resume and checkpointer.has_checkpoint()
    checkpointer.load_trained(checkpointer.get_checkpoint_file() if resumed else cfg.MODEL.WEIGHTS)
    return model
