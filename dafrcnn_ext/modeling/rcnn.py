"""The meta-architecture: a Faster R-CNN whose training step takes source and target images in one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import DeformConv, ModulatedDeformConv
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, build_backbone, build_proposal_generator
from detectron2.modeling.roi_heads import build_roi_heads
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..config import check_config, check_stock_trainer
from ..data.loader import Batch
from ..data.transfer import copy_to_device
from ..errors import ConfigError
from .alignment.domain_alignment import DomainAlignment
from .backbones import get_bottom_up, list_unused_features
from .ops import optimize_layers
from .ops.slicing import slice_maps
from .roi_heads import DAROIHeads, get_context_dim
from .rpn import IgnoredRegionRPN, RPNTargets
from .spectrum_learning import randomize_inputs

type FeatureMaps = dict[str, Tensor]


@META_ARCH_REGISTRY.register()
class DomainAdaptiveRCNN(GeneralizedRCNN):
    """`GeneralizedRCNN`, with the same inputs, outputs and weight names, plus `DomainAlignment`.

    In training, an input with `"is_target": True` is of the target domain. Its "instances" are read only if it has
    `"is_pseudo_labelled": True`. An input's "ignored_regions" give no negatives. Under the caller's autocast, boxes
    and losses stay in float32.
    """

    @configurable
    def __init__(
        self,
        *,
        alignment: DomainAlignment,
        learned_ring_count: int = 34,
        unused_features: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        """
        Args:
            alignment: the discriminators and the ICR head.
            learned_ring_count: how many rings FSDR-SL randomizes in an input that has an "fsdr_reference".
            unused_features: the FPN's outputs that no head reads. Their layers get a gradient of zero, because
                `DistributedDataParallel` waits for one from every trainable parameter.
        """
        super().__init__(**kwargs)
        self.alignment = alignment
        self.learned_ring_count = learned_ring_count
        self.unused_features = unused_features
        self.proposal_generator.rpn_head.register_forward_hook(_cast_outputs_to_float32)
        optimize_layers(self)
        # Detectron2's deformable kernels read their tensors as contiguous.
        is_deformable = any(isinstance(module, DeformConv | ModulatedDeformConv) for module in self.modules())
        self.memory_format = torch.contiguous_format if is_deformable else torch.channels_last
        self.to(memory_format=self.memory_format)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        check_config(cfg)
        check_stock_trainer(cfg)
        backbone = build_backbone(cfg)
        shapes = backbone.output_shape()
        is_stock_rpn = cfg.MODEL.PROPOSAL_GENERATOR.NAME == "RPN"
        proposal_generator = (IgnoredRegionRPN if is_stock_rpn else build_proposal_generator)(cfg, shapes)
        roi_heads = build_roi_heads(cfg, shapes)
        if not isinstance(roi_heads, DAROIHeads):
            raise ConfigError(
                f"MODEL.ROI_HEADS.NAME {cfg.MODEL.ROI_HEADS.NAME} cannot adapt. DomainAdaptiveRCNN needs "
                "DAStandardROIHeads, DARes5ROIHeads or a subclass of either."
            )
        region_dim = roi_heads.box_predictor.cls_score.in_features - get_context_dim(cfg)
        return {
            "backbone": backbone,
            "proposal_generator": proposal_generator,
            "roi_heads": roi_heads,
            # Built last, so that one seed starts every method from the same detector.
            "alignment": DomainAlignment(cfg, get_bottom_up(backbone).output_shape(), region_dim),
            "learned_ring_count": cfg.INPUT.FSDR.LEARNED_COUNT,
            "unused_features": list_unused_features(cfg, backbone),
            "input_format": cfg.INPUT.FORMAT,
            "vis_period": cfg.VIS_PERIOD,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    def forward(self, batched_inputs: Batch) -> Any:
        """A dict of losses in training; otherwise one `{"instances": Instances}` per image."""
        if not self.training:
            return self.inference(batched_inputs)
        source = [item for item in batched_inputs if not item.get("is_target")]
        target = [item for item in batched_inputs if item.get("is_target")]
        if self.alignment.needs_target and not target:
            raise ConfigError("Alignment needs target images in each batch. Load them with build_da_train_loader(cfg).")
        source = randomize_inputs(source, self._compute_entropy_gradients, self.learned_ring_count, self.device)
        labelled = source + (target if all(item.get("is_pseudo_labelled") for item in target) else [])
        ground_truth = [copy_to_device(item["instances"], self.device) for item in labelled]
        ignored_regions = [self._get_ignored_regions(item) for item in labelled]

        images = self.preprocess_image(source + target)
        features, bottom_up_features = self.extract_features(images)
        rpn_targets: list[Any] = ground_truth
        if isinstance(self.proposal_generator, IgnoredRegionRPN):
            rpn_targets = list(map(RPNTargets, ground_truth, ignored_regions))
        labelled_part = _slice_batch(images, features, slice(len(labelled)))
        proposals, rpn_losses = self.proposal_generator(*labelled_part, rpn_targets)
        if self.alignment.needs_target_regions and len(labelled) < len(images):
            proposals += self._generate_proposals(*_slice_batch(images, features, slice(len(labelled), None)))
        context = self.alignment.compute_context(bottom_up_features, images.image_sizes)
        regions, box_losses = self.roi_heads(images, features, proposals, ground_truth, context, ignored_regions)
        alignment_losses = self.alignment(
            bottom_up_features, images.image_sizes, regions, ground_truth[: len(source)], ignored_regions[: len(source)]
        )
        for name in self.unused_features:
            box_losses["loss_cls"] = box_losses["loss_cls"] + 0 * features[name].mean()
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training(source, proposals)
        return box_losses | rpn_losses | alignment_losses

    def inference(
        self, batched_inputs: Batch, detected_instances: list[Instances] | None = None, do_postprocess: bool = True
    ) -> Any:
        """As `GeneralizedRCNN.inference`."""
        images = self.preprocess_image(batched_inputs)
        features, bottom_up_features = self.extract_features(images)
        if detected_instances is None:
            proposals, _ = self.proposal_generator(images, features)
            context = self.alignment.compute_context(bottom_up_features, images.image_sizes)
            results, _ = self.roi_heads(images, features, proposals, None, context)
        else:
            results = [instances.to(self.device) for instances in detected_instances]
        results = self.roi_heads.forward_with_given_boxes(features, results)
        return self._postprocess(results, batched_inputs, images.image_sizes) if do_postprocess else results

    def preprocess_image(self, batched_inputs: Batch) -> ImageList:
        """As `GeneralizedRCNN.preprocess_image`, copying pinned images to the device without blocking."""
        images = [{"image": item["image"].to(self.device, non_blocking=True)} for item in batched_inputs]
        return super().preprocess_image(images)

    def extract_features(self, images: ImageList) -> tuple[FeatureMaps, FeatureMaps]:
        """The backbone's outputs, and those of the network under its FPN."""
        bottom_up_features: FeatureMaps = {}
        bottom_up = get_bottom_up(self.backbone)
        with bottom_up.register_forward_hook(lambda module, inputs, outputs: bottom_up_features.update(outputs)):
            return self.backbone(images.tensor.contiguous(memory_format=self.memory_format)), bottom_up_features

    def _get_ignored_regions(self, item: dict[str, Any]) -> Instances:
        if "ignored_regions" in item:
            return copy_to_device(item["ignored_regions"], self.device)
        boxes = Boxes(torch.empty(0, 4, device=self.device))
        classes = torch.empty(0, dtype=torch.int64, device=self.device)
        return Instances(item["instances"].image_size, gt_boxes=boxes, gt_classes=classes)

    def _compute_entropy_gradients(self, batched_inputs: Batch) -> list[Tensor]:
        """At each image's pixels, the gradient of the box head's entropy on its ground truth. No weight gets one."""
        images = self.preprocess_image(batched_inputs)
        images.tensor.requires_grad_()
        boxes = [copy_to_device(item["instances"], self.device).gt_boxes for item in batched_inputs]
        features, bottom_up_features = self.extract_features(images)
        context = self.alignment.compute_context(bottom_up_features, images.image_sizes)
        log_probability = self.roi_heads.classify_regions(features, boxes, context).class_logits.log_softmax(dim=1)
        (padded,) = torch.autograd.grad(-(log_probability.exp() * log_probability).sum(), images.tensor)
        gradients = zip(padded / self.pixel_std, images.image_sizes, strict=True)
        return [gradient[:, :height, :width] for gradient, (height, width) in gradients]

    @torch.no_grad()
    def _generate_proposals(self, images: ImageList, features: FeatureMaps) -> list[Instances]:
        """Proposals as at test time: with no labels, no loss and no graph."""
        proposals, _ = self.proposal_generator.eval()(images, features)
        self.proposal_generator.train()
        return proposals


def _slice_batch(images: ImageList, features: FeatureMaps, part: slice) -> tuple[ImageList, FeatureMaps]:
    sliced_features = {name: slice_maps(feature, part) for name, feature in features.items()}
    return ImageList(images.tensor[part], images.image_sizes[part]), sliced_features


def _cast_outputs_to_float32(
    module: nn.Module, inputs: Any, outputs: tuple[list[Tensor], ...]
) -> tuple[list[Tensor], ...]:
    return tuple([level.float() for level in levels] for levels in outputs)
