"""Models that run without this package."""

from .job import export
from .onnx_detector import load_onnx_detector

__all__ = ["export", "load_onnx_detector"]
