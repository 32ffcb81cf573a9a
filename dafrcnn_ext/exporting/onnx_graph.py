"""Faster R-CNN inference in a form that torch.export captures for any image size and batch size.

Detectron2's own branches on tensor values and loops over images. Here every list of boxes has a fixed length, and a box
that Detectron2 would drop gets the score DROPPED.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.transforms.resize import MIN_SIDE
from .onnx_operators import OPERATORS

DROPPED = -1e30


class DetectorGraph(nn.Module):
    """The resize, the normalization and the networks of `model`, with its NMS and each class's minimum score."""

    def __init__(self, cfg: CfgNode, model: Any, min_scores: Sequence[float], is_batched: bool) -> None:
        super().__init__()
        self.cfg = cfg
        self.model = model
        self.is_batched = is_batched
        self.size_divisibility = max(1, model.backbone.size_divisibility)
        self.min_scores = nn.Buffer(torch.tensor(min_scores, dtype=torch.float32))

    def forward(self, image: Tensor, network_input: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The boxes, scores and labels, and the value of `network_input`, which the exporter connects to it.

        torch.export cannot follow a data-dependent size through convolutions, but it can follow an input's.

        Args:
            image: RGB uint8, (N, H, W, 3) if `is_batched` and else (H, W, 3).
            network_input: the resized, normalized and padded images, (N, 3, h, w).
        """
        images = image if self.is_batched else image[None]
        size = torch.stack([torch.scalar_tensor(side, dtype=torch.int64) for side in images.shape[1:3]])
        resized_size = self._compute_resized_size(size)
        limits = resized_size.flip(0).repeat(2).float()
        features = self.model.backbone(network_input)
        boxes, scores, labels = self._classify(features, *self._propose(features, limits), limits)
        is_kept = (scores >= self.min_scores[labels]) & _has_min_size(boxes, 0)
        boxes = boxes * (size.flip(0).repeat(2).float() / limits)
        if self.is_batched:
            outputs = (boxes * is_kept[:, :, None], scores.where(is_kept, 0), labels.where(is_kept, -1))
        else:
            indices = is_kept[0].nonzero()[:, 0]
            outputs = (boxes[0][indices], scores[0][indices], labels[0][indices])
        return *outputs, self._preprocess(images, size, resized_size)

    def _compute_resized_size(self, size: Tensor) -> Tensor:
        """`compute_output_shape` on a tensor."""
        settings = self.cfg.INPUT
        if not settings.MIN_SIZE_TEST:
            return size
        sides = size.double()
        scale = torch.minimum(settings.MIN_SIZE_TEST / sides.min(), settings.MAX_SIZE_TEST / sides.max())
        return (sides * scale + 0.5).long().clamp(min=MIN_SIDE)

    def _preprocess(self, images: Tensor, size: Tensor, resized_size: Tensor) -> Tensor:
        pixels = (images if self.cfg.INPUT.FORMAT == "RGB" else images.flip(3)).permute(0, 3, 1, 2).float()
        # Horizontally and then vertically, with rounding between, as Pillow does.
        for shape in (torch.stack([size[0], resized_size[1]]), resized_size):
            pixels = (OPERATORS.resize(pixels, shape) + 0.5).floor()
        multiple = self.size_divisibility
        padding = (multiple - resized_size % multiple) % multiple
        return OPERATORS.pad((pixels - self.model.pixel_mean) / self.model.pixel_std, padding)

    def _propose(self, features: dict[str, Tensor], limits: Tensor) -> tuple[Tensor, Tensor]:
        """The RPN's boxes (N, P, 4) and logits (N, P)."""
        rpn = self.model.proposal_generator
        generator = rpn.anchor_generator
        level_boxes = []
        level_logits = []
        outputs = rpn.rpn_head([features[name] for name in rpn.in_features])
        for logits, deltas, cell_anchors, stride in zip(
            *outputs, generator.cell_anchors, generator.strides, strict=True
        ):
            batch_size, anchor_count, _, width = logits.shape
            logits, indices = _select_top(logits.permute(0, 2, 3, 1).flatten(1), rpn.pre_nms_topk[False])
            deltas = _gather_boxes(deltas.permute(0, 2, 3, 1).reshape(batch_size, -1, 4), indices)
            cells = indices // anchor_count
            rows = cells // width
            centres = (torch.stack([cells - rows * width, rows], 2).repeat(1, 1, 2) + generator.offset) * stride
            anchors = cell_anchors[indices % anchor_count] + centres
            boxes = rpn.box2box_transform.apply_deltas(deltas.flatten(0, 1), anchors.flatten(0, 1))
            level_boxes.append(boxes.view_as(deltas))
            level_logits.append(logits)
        boxes = torch.stack(level_boxes, 1).clamp(min=0).minimum(limits)
        logits = torch.stack(level_logits, 1).where(_has_min_size(boxes, rpn.min_box_size), DROPPED)
        return _apply_nms(boxes, logits, rpn.nms_thresh, DROPPED / 2, rpn.post_nms_topk[False])[:2]

    def _classify(
        self, features: dict[str, Tensor], proposals: Tensor, logits: Tensor, limits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The detections' boxes (N, D, 4), scores (N, D) and labels (N, D)."""
        heads = self.model.roi_heads
        predictor = heads.box_predictor
        if hasattr(heads, "res5"):
            regions = heads.res5(self._pool(heads.pooler, features, proposals)).mean(dim=(2, 3))
        else:
            regions = heads.box_head(self._pool(heads.box_pooler, features, proposals))
        class_logits, deltas = predictor(regions)
        scores = class_logits.softmax(1)[:, :-1].unflatten(0, logits.shape).where(logits[:, :, None] > DROPPED, 0)
        boxes = predictor.box2box_transform.apply_deltas(deltas, proposals.flatten(0, 1))
        boxes = boxes.reshape(*logits.shape, -1, 4).clamp(min=0).minimum(limits).expand(*scores.shape, 4)
        max_count = predictor.test_topk_per_image if predictor.test_topk_per_image >= 0 else scores[0].numel()
        by_class = (boxes.transpose(1, 2), scores.transpose(1, 2))
        return _apply_nms(*by_class, predictor.test_nms_thresh, predictor.test_score_thresh, max_count)

    def _pool(self, pooler: Any, features: dict[str, Tensor], proposals: Tensor) -> Tensor:
        """`ROIPooler`'s (N P, C, h, w)."""
        head = self.cfg.MODEL.ROI_BOX_HEAD
        maps = [features[name] for name in self.cfg.MODEL.ROI_HEADS.IN_FEATURES]
        boxes = proposals.flatten(0, 1)
        image_indices = torch.arange(proposals.shape[0])[:, None].expand(proposals.shape[:2]).reshape(-1, 1)
        rois = torch.cat([image_indices.float(), boxes], 1)
        levels = assign_boxes_to_levels(
            [Boxes(boxes)], pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
        )
        pooled = boxes.new_zeros(boxes.shape[0], maps[0].shape[1], *pooler.output_size)
        for level, feature in enumerate(maps):
            options = (head.POOLER_TYPE, 0.5 ** (pooler.min_level + level), head.POOLER_SAMPLING_RATIO)
            pooled = OPERATORS.pool_level(pooled, feature, rois, levels == level, *options)
        return pooled


def _apply_nms(
    boxes: Tensor, scores: Tensor, max_iou: float, min_score: float, max_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each image's best `max_count` boxes, scores and group indices, after NMS within each of (N, G, R) groups."""
    mask = OPERATORS.nms_mask(scores.flatten(0, 1)[:, None], boxes.flatten(0, 1), float(max_iou), float(min_score))
    kept_scores = scores.where(mask.view(scores.shape) > 0, DROPPED).flatten(1)
    top_scores, indices = kept_scores.topk(min(max_count, kept_scores.shape[1]))
    return _gather_boxes(boxes.flatten(1, 2), indices), top_scores, indices // scores.shape[2]


def _select_top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` of (N, R) `scores` for any R. Beyond R, the scores are DROPPED and the indices 0."""
    top_scores, indices = F.pad(scores, [0, count], value=DROPPED).topk(count)
    return top_scores, indices.where(top_scores > DROPPED, 0)


def _gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    return boxes.gather(1, indices[:, :, None].expand(-1, -1, 4))


def _has_min_size(boxes: Tensor, min_size: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] > min_size) & (boxes[..., 3] - boxes[..., 1] > min_size)
