"""FSDR as a Detectron2 augmentation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from numpy.typing import NDArray

from .randomize import randomize
from .references import References
from .rings import PAPER_RINGS, RING_COUNT, expand_ring_spans


class FSDRTransform(T.Transform):
    """Randomizes `rings` of an image with one `reference`. Boxes and masks stay as they are."""

    def __init__(self, reference: NDArray, rings: Sequence[int]) -> None:
        super().__init__()
        self.reference = reference
        self.rings = rings

    def apply_image(self, img: NDArray) -> NDArray:
        return randomize(img, self.reference, self.rings)

    def apply_coords(self, coords: NDArray) -> NDArray:
        return coords

    def apply_segmentation(self, segmentation: NDArray) -> NDArray:
        return segmentation

    def inverse(self) -> T.Transform:
        return T.NoOpTransform()


class FSDR(T.Augmentation):
    """Frequency-space domain randomization, for any `DatasetMapper`. Put it after the resize, where it costs least.

    Like Detectron2's own augmentations, it draws from NumPy's global generator.
    """

    def __init__(
        self,
        references: str | Path | Sequence[str | Path] = (),
        rings: Iterable[int] = (),
        probability: float = 0.5,
        image_format: str = "BGR",
    ) -> None:
        """
        Args:
            references: image directories or datasets. With none, each image is its own reference, restyled.
            rings: which of the 64 rings to randomize. By default, the paper's with `references`, and all without.
            probability: the fraction of images that are randomized.
            image_format: the mapper's channel order, "BGR" or "RGB".
        """
        specs = [references] if isinstance(references, str | Path) else references
        self.references = References([str(spec) for spec in specs], image_format)
        # Another scene's middle rings would repaint the objects, whereas a restyled copy's are the objects' own.
        self.rings = tuple(rings) or (PAPER_RINGS if specs else tuple(range(RING_COUNT)))
        self.probability = probability
        self.image_format = image_format
        if not all(0 <= ring < RING_COUNT for ring in self.rings):
            raise ValueError(f"Rings are numbered from 0 to {RING_COUNT - 1}, not {self.rings}.")

    @classmethod
    def from_config(cls, cfg: CfgNode) -> Self:
        """The augmentation that INPUT.FSDR describes."""
        settings = cfg.INPUT.FSDR
        return cls(settings.REFERENCES, expand_ring_spans(settings.RINGS), settings.PROBABILITY, cfg.INPUT.FORMAT)

    def get_transform(self, image: NDArray) -> T.Transform:
        if np.random.random() >= self.probability:
            return T.NoOpTransform()
        return FSDRTransform(self.references.draw(image), self.rings)
