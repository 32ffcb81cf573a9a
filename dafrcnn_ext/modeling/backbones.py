"""The backbones that Detectron2 lacks, and the maps that alignment reads from any backbone."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ROI_BOX_HEAD_REGISTRY, Backbone, build_resnet_backbone
from torch import Tensor, nn

from ..errors import ConfigError
from .timm_backbone import build_timm_fpn


def get_bottom_up(backbone: Backbone) -> Backbone:
    """The classification network in a backbone: what lies under its FPN, if it has one."""
    return getattr(backbone, "bottom_up", backbone)


def list_unused_features(cfg: CfgNode, backbone: Backbone) -> list[str]:
    """The outputs of an FPN that have a layer of their own, and that neither the RPN nor the ROI heads read."""
    if not isinstance(backbone, FPN):
        return []
    used = {*cfg.MODEL.RPN.IN_FEATURES, *cfg.MODEL.ROI_HEADS.IN_FEATURES}
    return [name for name in list(backbone.output_shape())[: len(backbone.output_convs)] if name not in used]


def select_alignment_features(cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> dict[str, str]:
    """The names of the "low" and "high" maps among a bottom-up network's output `shapes`.

    They are DA.EARLY_FEATURE and DA.LAST_FEATURE or, where those are empty, the finest and the coarsest map.
    """
    for key in ("EARLY_FEATURE", "LAST_FEATURE"):
        if cfg.DA[key] and cfg.DA[key] not in shapes:
            raise ConfigError(f"DA.{key} is {cfg.DA[key]}, but the backbone's maps are {', '.join(shapes)}.")
    names = sorted(shapes, key=lambda name: shapes[name].stride)
    return {"low": cfg.DA.EARLY_FEATURE or names[0], "high": cfg.DA.LAST_FEATURE or names[-1]}


def list_low_level_parameters(cfg: CfgNode, backbone: Backbone) -> list[nn.Parameter]:
    """The trainable parameters that the "low" map depends on."""
    bottom_up = get_bottom_up(backbone)
    return _list_upstream_parameters(cfg, bottom_up, select_alignment_features(cfg, bottom_up.output_shape())["low"])


def _list_upstream_parameters(cfg: CfgNode, bottom_up: Backbone, feature_name: str) -> list[nn.Parameter]:
    """The trainable parameters that a map depends on, found by a backward pass through a blank image."""
    parameters = [parameter for parameter in bottom_up.parameters() if parameter.requires_grad]
    if not parameters:
        return []
    was_training = bottom_up.training
    with torch.enable_grad():
        image = parameters[0].new_zeros(1, len(cfg.MODEL.PIXEL_MEAN), 64, 64).requires_grad_()
        gradients = torch.autograd.grad(bottom_up.eval()(image)[feature_name].sum(), parameters, allow_unused=True)
    bottom_up.train(was_training)
    return [parameter for parameter, gradient in zip(parameters, gradients, strict=True) if gradient is not None]


class VGG16(Backbone):
    """VGG-16's convolutions. Its outputs are "block1" (stride 1) to "block5" (stride 16)."""

    BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))

    def __init__(self, in_channels: int, freeze_at: int) -> None:
        super().__init__()
        self.shapes = {}
        for index, (width, depth) in enumerate(self.BLOCKS):
            block = nn.Sequential(nn.MaxPool2d(2)) if index else nn.Sequential()
            for _ in range(depth):
                conv = nn.Conv2d(in_channels, width, 3, padding=1)
                nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
                block.extend([conv, nn.ReLU(inplace=True)])
                in_channels = width
            name = f"block{index + 1}"
            self.add_module(name, block.requires_grad_(index >= freeze_at))
            self.shapes[name] = ShapeSpec(channels=width, stride=2**index)
        self._out_features = list(self.shapes)

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        features = {}
        for name, block in self.named_children():
            x = block(x)
            features[name] = x
        return features


@BACKBONE_REGISTRY.register()
def build_vgg16_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> VGG16:
    """VGG-16 with its first MODEL.BACKBONE.FREEZE_AT blocks frozen."""
    return VGG16(input_shape.channels, cfg.MODEL.BACKBONE.FREEZE_AT)


@ROI_BOX_HEAD_REGISTRY.register()
class VGG16BoxHead(nn.Sequential):
    """VGG-16's two fully connected layers, with their dropout."""

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__(nn.Flatten())
        width = cfg.MODEL.ROI_BOX_HEAD.FC_DIM
        for index, inputs in enumerate([input_shape.channels * input_shape.height * input_shape.width, width], 1):
            self.add_module(f"fc{index}", nn.Linear(inputs, width))
            self.add_module(f"relu{index}", nn.ReLU(inplace=True))
            self.add_module(f"dropout{index}", nn.Dropout(0.5))
        self.output_shape = ShapeSpec(channels=width)


@BACKBONE_REGISTRY.register()
def build_short_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """An FPN with no level above MODEL.FPN.IN_FEATURES. Detectron2's own adds one, and so needs res5."""
    fpn = cfg.MODEL.FPN
    bottom_up = build_resnet_backbone(cfg, input_shape)
    return FPN(bottom_up, fpn.IN_FEATURES, fpn.OUT_CHANNELS, norm=fpn.NORM, fuse_type=fpn.FUSE_TYPE)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """An FPN over MODEL.FPN.IN_FEATURES of the timm model MODEL.BACKBONE.TIMM_NAME.

    A MODEL.BACKBONE.FREEZE_AT of N, from 2, freezes the layers up to the map resN.
    """
    fpn = cfg.MODEL.FPN
    backbone = build_timm_fpn(cfg.MODEL.BACKBONE.TIMM_NAME, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, fpn.FUSE_TYPE)
    if cfg.MODEL.BACKBONE.FREEZE_AT >= 2:
        last_frozen = min(f"res{cfg.MODEL.BACKBONE.FREEZE_AT}", fpn.IN_FEATURES[-1])
        for parameter in _list_upstream_parameters(cfg, backbone.bottom_up, last_frozen):
            parameter.requires_grad_(False)
    return backbone
