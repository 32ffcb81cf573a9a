"""Choose the image size, anchors, number of detections and steps from the source's images and boxes."""

import math
from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode
from numpy.typing import NDArray

from ..config import set_length
from .dataset import Dataset
from .transforms.resize import get_tile_size

SIDE_STEP = 32
# Images grow until this percentile of the objects reaches FIT.SMALL_OBJECT, or that of their longer sides fills
# the window, or they are this many times their own size.
SMALL_PERCENTILE = 10
LARGE_PERCENTILE = 95
MAX_ENLARGEMENT = 2.0
MAX_WINDOW_FACTOR = 2
# Images that the preset reduces below this scale keep the small objects of every class, up to their own resolution.
LARGE_IMAGE_SCALE = 0.25
# Images are tiled if they exceed FIT.MAX_SIDE and their objects need this many times the preset's long side.
MIN_TILED_GROWTH = 2
# Beyond this limit on detections, only the images that fill it pay for a higher one.
MAX_FITTED_DETECTIONS = 1000


def fit_to_data(cfg: CfgNode, sources: Sequence[Dataset]) -> None:
    """Set the values that the switches under FIT ask for, and turn those switches off.

    With no source, the settings of the weights hold, and the length follows the minimum of FIT.STEP_RANGE.
    """
    fit = cfg.FIT
    if sources:
        _fit_to_objects(cfg, sources)
    if fit.STEPS:
        _fit_steps(cfg, sources)
    fit.update(IMAGE_SIZE=False, ANCHORS=False, DETECTIONS=False, STEPS=False)


def compute_resize_scales(cfg: CfgNode, sizes: NDArray, is_train: bool = False) -> NDArray:
    """How much images of these (width, height) are enlarged at test time, or on average in training. Shape (N, 1)."""
    settings = cfg.INPUT
    short_side = np.mean(settings.MIN_SIZE_TRAIN) if is_train else settings.MIN_SIZE_TEST
    long_side = settings.MAX_SIZE_TRAIN if is_train else settings.MAX_SIZE_TEST
    if not short_side:
        return np.ones((len(sizes), 1))
    if tile_size := get_tile_size(cfg, is_train):
        return np.full((len(sizes), 1), short_side / tile_size)
    return _compute_whole_image_scales(short_side, long_side, sizes)


def compute_window_area(cfg: CfgNode, sizes: NDArray) -> float:
    """The mean pixel count of a training input, for images of these (width, height)."""
    resized = sizes * compute_resize_scales(cfg, sizes, is_train=True)
    return float(np.minimum(resized, cfg.INPUT.WINDOW or np.inf).prod(1).mean())


def multiply_detection_limits(cfg: CfgNode, factor: int) -> None:
    """Multiply the test-time limits on detections and proposals."""
    cfg.TEST.DETECTIONS_PER_IMAGE *= factor
    cfg.MODEL.RPN.PRE_NMS_TOPK_TEST *= factor
    cfg.MODEL.RPN.POST_NMS_TOPK_TEST *= factor


def _compute_whole_image_scales(short_side: float, long_side: float, sizes: NDArray) -> NDArray:
    return np.minimum(short_side / sizes.min(1), long_side / sizes.max(1))[:, None]


def _fit_to_objects(cfg: CfgNode, sources: Sequence[Dataset]) -> None:
    parts = [source.objects[~source.objects["crowd"]] for source in sources]
    objects = np.concatenate(parts)
    if not len(objects):
        return
    boxes = objects["box"][:, 2:] - objects["box"][:, :2]
    image_sizes = np.concatenate([source.sizes[part["image"]] for source, part in zip(sources, parts, strict=True)])
    if cfg.FIT.IMAGE_SIZE and cfg.INPUT.MIN_SIZE_TEST:
        _fit_image_size(cfg, boxes, objects["label"], image_sizes)
    if cfg.FIT.ANCHORS:
        _fit_anchors(cfg, boxes * compute_resize_scales(cfg, image_sizes, is_train=cfg.INPUT.TILE_SIZE_TEST >= 0))
    if cfg.FIT.DETECTIONS:
        _fit_detections(cfg, np.concatenate([_count_objects(part, cfg.INPUT.TILE_SIZE_TRAIN) for part in parts]))
    scales = compute_resize_scales(cfg, image_sizes, is_train=True)
    cfg.MODEL.SOURCE_SCALE = float(f"{np.median(scales):.4g}")
    object_sizes = np.sqrt((boxes * scales).prod(1))
    sizes_by_class = (object_sizes[objects["label"] == label] for label in range(len(sources[0].classes)))
    cfg.MODEL.OBJECT_SIZES = [round(float(np.median(sizes)), 1) if len(sizes) else 0.0 for sizes in sizes_by_class]


def _fit_steps(cfg: CfgNode, sources: Sequence[Dataset]) -> None:
    """FIT.EPOCHS passes within FIT.STEP_RANGE, and up to twice that if a window shows only part of an image.

    Of tiled images, each tile counts as an image.
    """
    lowest, highest = cfg.FIT.STEP_RANGE
    tile_size = cfg.INPUT.TILE_SIZE_TRAIN
    image_count = sum(source.sizes.prod(1).sum() / tile_size**2 if tile_size else len(source) for source in sources)
    steps = max(lowest, round(cfg.FIT.EPOCHS * image_count / cfg.SOLVER.IMS_PER_BATCH, -1))
    if sources and not tile_size:
        sizes = np.concatenate([source.sizes for source in sources])
        image_area = (sizes * compute_resize_scales(cfg, sizes, is_train=True)).prod(1).mean()
        steps *= min(MAX_WINDOW_FACTOR, image_area / compute_window_area(cfg, sizes))
    set_length(cfg.SOLVER, max(1, round(cfg.FIT.STEP_FRACTION * min(steps, highest))))


def _fit_image_size(cfg: CfgNode, boxes: NDArray, labels: NDArray, images: NDArray) -> None:
    settings = cfg.INPUT
    scales = _compute_whole_image_scales(settings.MIN_SIZE_TEST, settings.MAX_SIZE_TEST, images)
    window = round(cfg.FIT.WINDOW * settings.MIN_SIZE_TEST)
    growth = _compute_growth(cfg, boxes, labels, scales, window)
    long_side = np.median(images.max(1) * scales[:, 0])
    is_large = np.median(images.max(1)) > cfg.FIT.MAX_SIDE and not cfg.MODEL.MASK_ON
    if is_large and growth * long_side > min(MIN_TILED_GROWTH * settings.MAX_SIZE_TEST, cfg.FIT.MAX_SIDE):
        scale = np.median(scales)
        scale *= _compute_growth(cfg, boxes, labels, np.full_like(scales, scale), window)
        settings.TILE_SIZE_TRAIN = round(settings.MIN_SIZE_TEST / scale)
        settings.WINDOW = settings.WINDOW or window
        return
    growth = min(growth, cfg.FIT.MAX_SIDE / long_side)
    side = int(settings.MIN_SIZE_TEST * growth // SIDE_STEP * SIDE_STEP)
    if side > settings.MIN_SIZE_TEST:
        longest = min(round(settings.MAX_SIZE_TEST * side / settings.MIN_SIZE_TEST), cfg.FIT.MAX_SIDE)
        settings.MIN_SIZE_TRAIN = (side,)
        settings.MIN_SIZE_TEST = side
        settings.MAX_SIZE_TRAIN = settings.MAX_SIZE_TEST = longest
        settings.WINDOW = settings.WINDOW or window


def _compute_growth(cfg: CfgNode, boxes: NDArray, labels: NDArray, scales: NDArray, window: int) -> float:
    """The factor on `scales` (N, 1) that the objects of these widths and heights (N, 2) need."""
    scaled = boxes * scales
    sizes = np.sqrt(scaled.prod(1))
    scale = np.median(scales)
    growth = cfg.FIT.SMALL_OBJECT / np.percentile(sizes, SMALL_PERCENTILE)
    if growth > 1 and scale < LARGE_IMAGE_SCALE:
        smallest = min(np.percentile(sizes[labels == label], SMALL_PERCENTILE) for label in np.unique(labels))
        growth = max(growth, min(cfg.FIT.SMALL_OBJECT / smallest, 1 / scale))
    return float(min(growth, window / np.percentile(scaled.max(1), LARGE_PERCENTILE), MAX_ENLARGEMENT / scale))


def _count_objects(objects: NDArray, tile_size: int) -> NDArray:
    """The number of objects in each image or, with a `tile_size`, in each tile that has any."""
    if not tile_size:
        return np.bincount(objects["image"], minlength=1)
    cells = np.column_stack([objects["image"], objects["box"][:, :2] // tile_size])
    return np.unique(cells, axis=0, return_counts=True)[1]


def _fit_detections(cfg: CfgNode, counts: NDArray) -> None:
    """Allow twice the objects of a crowded source image, with proposals in the preset's proportion.

    Images that are far more crowded than the rest set only TEST.DETECTION_GROWTH, which costs the others nothing.
    """
    count = np.percentile(counts, 99)
    if not cfg.MODEL.MASK_ON:  # masks are scored with fixed limits
        count = min(count, 2 * np.percentile(counts, 90, method="lower"), MAX_FITTED_DETECTIONS / 2)
    growth, max_growth = (math.ceil(max(1, 2 * each / cfg.TEST.DETECTIONS_PER_IMAGE)) for each in (count, counts.max()))
    cfg.TEST.DETECTION_GROWTH = max(cfg.TEST.DETECTION_GROWTH, math.ceil(max_growth / growth))
    multiply_detection_limits(cfg, growth)


def _fit_anchors(cfg: CfgNode, boxes: NDArray) -> None:
    """Spread the anchors evenly in scale, over the preset's range and as far below it as the objects go."""
    anchors = cfg.MODEL.ANCHOR_GENERATOR
    sizes = np.array(anchors.SIZES, float)
    smallest = max(4.0, np.percentile(np.sqrt(boxes.prod(1)), 2))
    if smallest < sizes.min():
        anchors.SIZES = np.geomspace(smallest, sizes.max(), sizes.size).round().reshape(sizes.shape).tolist()
        # An anchor that is small beside its stride seldom overlaps an object by the usual 0.7.
        cfg.MODEL.RPN.IOU_THRESHOLDS = [0.3, 0.5]
    flat, tall = np.percentile(boxes[:, 1] / boxes[:, 0], [10, 90])
    # At least as far apart as the usual 0.5, 1 and 2, in case the target's shapes differ.
    middle = np.sqrt(flat * tall)
    spread = max(2.0, np.sqrt(tall / flat))
    if abs(np.log2(middle)) > 0.25 or spread > 2.5:
        anchors.ASPECT_RATIOS = [[float(f"{middle * spread**power:.2g}") for power in (-1, 0, 1)]]
