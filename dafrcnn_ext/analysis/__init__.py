"""Measurements of a detector, and of how two domains differ."""

from .emd import ClassMeans, Distance, compute_emd
from .spectrum import SpectrumAnalysis, analyse_spectrum

__all__ = ["ClassMeans", "Distance", "SpectrumAnalysis", "analyse_spectrum", "compute_emd"]
