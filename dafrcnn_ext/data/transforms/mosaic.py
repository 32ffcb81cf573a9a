"""Fill a training image with tiles of several, so that a step sees more objects and scenes at the same cost."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
from detectron2.structures import Instances

from .ground_truth import LabelledImage, translate_instances

# How far a cut may lie from its even position, as a fraction of a tile.
CUT_JITTER = 0.3


def build_mosaic(
    records: Sequence[dict[str, Any]],
    width: int,
    height: int,
    map_tile: Callable[[dict[str, Any], tuple[int, int]], LabelledImage],
) -> LabelledImage:
    """A square grid of `records`. `map_tile` gives a record's tile of at most a width and height."""
    grid_size = math.isqrt(len(records))
    image = np.zeros((height, width, 3), np.uint8)
    objects = []
    ignored_regions = []
    cells = product(_draw_spans(width, grid_size), _draw_spans(height, grid_size))
    for record, ((left, right), (top, bottom)) in zip(records, cells, strict=False):
        tile = map_tile(record, (right - left, bottom - top))
        image[top : top + tile.image.shape[0], left : left + tile.image.shape[1]] = tile.image
        objects.append(translate_instances(tile.objects, left, top, (height, width)))
        ignored_regions.append(translate_instances(tile.ignored_regions, left, top, (height, width)))
    return LabelledImage(image, Instances.cat(objects), Instances.cat(ignored_regions))


def _draw_spans(length: int, count: int) -> list[tuple[int, int]]:
    cuts = (np.arange(1, count) + np.random.uniform(-CUT_JITTER, CUT_JITTER, count - 1)) * length / count
    return list(pairwise(np.unique([0, *cuts.astype(int), length]).tolist()))
