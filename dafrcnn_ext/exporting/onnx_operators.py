"""Operators that hide data-dependent shapes from torch.export, with their translations to ONNX.

They exist only to be exported, so each has a shape function and no kernel.
"""

# onnxscript types each constant as the union of all tensor types.
# mypy: disable-error-code="arg-type, index, return-value, type-var"

import operator
from typing import Any

import torch
from onnxscript import FLOAT, INT64
from onnxscript import opset18 as op
from torch import Tensor

OPSET = 18  # the first whose Resize has antialiasing

torch.library.define("dafrcnn::resize", "(Tensor pixels, Tensor shape) -> Tensor")
torch.library.define("dafrcnn::pad", "(Tensor pixels, Tensor padding) -> Tensor")
torch.library.define("dafrcnn::nms_mask", "(Tensor scores, Tensor boxes, float max_iou, float min_score) -> Tensor")
torch.library.define(
    "dafrcnn::pool_level",
    "(Tensor pooled, Tensor feature, Tensor rois, Tensor mask, str kind, float scale, int sampling_ratio) -> Tensor",
)


@torch.library.register_fake("dafrcnn::resize")
@torch.library.register_fake("dafrcnn::pad")
def _infer_image_shape(pixels: Tensor, argument: Tensor) -> Tensor:
    context = torch.library.get_ctx()
    return pixels.new_empty(*pixels.shape[:2], context.new_dynamic_size(min=2), context.new_dynamic_size(min=2))


@torch.library.register_fake("dafrcnn::nms_mask")
@torch.library.register_fake("dafrcnn::pool_level")
def _infer_same_shape(first: Tensor, *arguments: Any) -> Tensor:
    return first.new_empty(first.shape)


def _translate_resize(pixels: FLOAT, shape: INT64) -> FLOAT:
    """Pillow's bilinear resize of (N, 3, H, W) to the height and width in `shape`."""
    sizes = op.Concat(op.Shape(pixels, end=2), shape, axis=0)
    return op.Resize(pixels, None, None, sizes, mode="linear", antialias=1, exclude_outside=1)


def _translate_pad(pixels: FLOAT, padding: INT64) -> FLOAT:
    """(N, 3, H, W) with `padding` rows and columns of zeros after its last."""
    return op.Pad(pixels, op.Concat(op.Constant(value_ints=[0] * 6), padding, axis=0))


def _translate_nms_mask(scores: FLOAT, boxes: FLOAT, max_iou: float, min_score: float) -> FLOAT:
    """1 where a box survives the NMS of its row and 0 elsewhere, for (B, 1, R) `scores` and (B, R, 4) `boxes`."""
    thresholds = (op.Constant(value_floats=[value]) for value in (max_iou, min_score))
    indices = op.NonMaxSuppression(boxes, scores, op.Shape(scores, start=2), *thresholds)
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(indices, end=1))
    return op.ScatterND(op.ConstantOfShape(op.Shape(scores)), indices, ones)


def _translate_pool_level(
    pooled: FLOAT, feature: FLOAT, rois: FLOAT, mask: Any, kind: str, scale: float, sampling_ratio: int
) -> FLOAT:
    """`pooled` (R, C, h, w) with its rows under `mask` pooled from `feature` at `rois` (R, 5): image index and box."""
    height, width = pooled.shape[2:]
    selected = op.Compress(rois, mask, axis=0)
    if kind == "ROIPool":
        regions = op.MaxRoiPool(feature, selected, pooled_shape=[height, width], spatial_scale=scale)
    else:
        regions = op.RoiAlign(
            feature,
            op.Gather(selected, op.Constant(value_ints=[1, 2, 3, 4]), axis=1),
            op.Cast(op.Gather(selected, op.Constant(value_int=0), axis=1), to=INT64.dtype),
            coordinate_transformation_mode="half_pixel" if kind == "ROIAlignV2" else "output_half_pixel",
            output_height=height,
            output_width=width,
            sampling_ratio=sampling_ratio,
            spatial_scale=scale,
        )
    return op.ScatterND(pooled, op.Transpose(op.NonZero(mask)), regions)


def _translate_size_modulo(dividend: Any, divisor: Any) -> INT64:
    """`%` on sizes. The exporter of PyTorch 2.9 fails if the dividend is a constant, as in ConvNeXt's reshapes."""
    return op.Mod(*(op.Constant(value_int=size) if isinstance(size, int) else size for size in (dividend, divisor)))


OPERATORS = torch.ops.dafrcnn
TRANSLATIONS: dict[Any, Any] = {
    operator.mod: _translate_size_modulo,
    OPERATORS.resize.default: _translate_resize,
    OPERATORS.pad.default: _translate_pad,
    OPERATORS.nms_mask.default: _translate_nms_mask,
    OPERATORS.pool_level.default: _translate_pool_level,
}
