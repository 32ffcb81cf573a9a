"""Checkpoints, pretrained and external weights, and loading a trained detector."""

from .checkpointer import DACheckpointer
from .conventions import CONVENTION_KEYS
from .detector_import import read_class_names
from .loading import load_detector
from .reading import read_conventions, read_weights_classes

__all__ = [
    "CONVENTION_KEYS",
    "DACheckpointer",
    "load_detector",
    "read_class_names",
    "read_conventions",
    "read_weights_classes",
]
