"""The detector and its training-only parts. Importing this registers them with Detectron2."""

from .alignment.custom_losses import DOMAIN_LOSS_REGISTRY, DomainFeatures
from .alignment.discriminators import GlobalDiscriminator, InstanceDiscriminator, PixelDiscriminator, reverse_gradient
from .alignment.domain_alignment import DomainAlignment
from .alignment.icr import ImageClassifier
from .alignment.padding import pool_masked
from .backbones import (
    VGG16,
    VGG16BoxHead,
    build_short_resnet_fpn_backbone,
    build_timm_fpn_backbone,
    build_vgg16_backbone,
    get_bottom_up,
    list_low_level_parameters,
)
from .rcnn import DomainAdaptiveRCNN
from .roi_heads import DARes5ROIHeads, DAStandardROIHeads

__all__ = [
    "DOMAIN_LOSS_REGISTRY",
    "VGG16",
    "DARes5ROIHeads",
    "DAStandardROIHeads",
    "DomainAdaptiveRCNN",
    "DomainAlignment",
    "DomainFeatures",
    "GlobalDiscriminator",
    "ImageClassifier",
    "InstanceDiscriminator",
    "PixelDiscriminator",
    "VGG16BoxHead",
    "build_short_resnet_fpn_backbone",
    "build_timm_fpn_backbone",
    "build_vgg16_backbone",
    "get_bottom_up",
    "list_low_level_parameters",
    "pool_masked",
    "reverse_gradient",
]
