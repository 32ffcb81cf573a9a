"""Run a finished run's detector on images: input conversion, batching and score thresholds."""

from .predictor import Predictor

__all__ = ["Predictor"]
