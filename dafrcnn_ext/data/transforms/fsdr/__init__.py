"""Frequency-space domain randomization (Huang et al., "FSDR", CVPR 2021)."""

from .augmentation import FSDR, FSDRTransform
from .randomize import randomize
from .references import References
from .rings import (
    PAPER_RINGS,
    RING_COUNT,
    band_pass,
    band_reject,
    compute_ring_index,
    decompose,
    expand_ring_spans,
    group_ring_spans,
)

__all__ = [
    "FSDR",
    "PAPER_RINGS",
    "RING_COUNT",
    "FSDRTransform",
    "References",
    "band_pass",
    "band_reject",
    "compute_ring_index",
    "decompose",
    "expand_ring_spans",
    "group_ring_spans",
    "randomize",
]
