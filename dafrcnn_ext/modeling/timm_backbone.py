"""Any timm feature extractor as a Detectron2 backbone. This module imports only timm, PyTorch and Detectron2."""

from collections.abc import Sequence
from typing import Any, Self

from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, Backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor, nn
from torch.nn import functional as F

# The outputs are named like a ResNet's, so that the FPN and DA keys are the same for every backbone.
STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


def create_feature_extractor(name: str, max_stride: int = 32, pretrained: bool = False) -> Any:
    """timm's model `name` with `features_only`, for any input size, without its stages beyond `max_stride`."""
    import timm  # takes a second, and other backbones do not need it

    extractor: Any = timm.create_model(name, features_only=True)
    strides = extractor.feature_info.reduction()
    options: dict[str, Any] = {}
    if hasattr(extractor, "feature_hooks"):  # the wrappers of MobileNet and EfficientNet keep their unused stages
        options["feature_cls"] = "getter"
    if len(set(strides)) == 1:  # a plain ViT
        options["dynamic_img_size"] = True
    else:
        options["out_indices"] = range(max(1, sum(stride <= max_stride for stride in strides)))
        if getattr(extractor, "output_fmt", None) == "NHWC":  # Swin
            options["strict_img_size"] = False
    return timm.create_model(name, features_only=True, pretrained=pretrained, **options)


class TimmBackbone(Backbone):
    """The maps "res2" to `last_feature` of a timm model. Its weights have timm's names under `extractor.`.

    Each location is normalized over its channels: the stages of a ConvNeXt or ViT differ in scale by orders of
    magnitude. A stride that the model lacks is resampled from the nearest that it has. Batch norms keep their
    pretrained statistics.
    """

    def __init__(self, name: str, last_feature: str = "res5") -> None:
        super().__init__()
        self.extractor = create_feature_extractor(name, STRIDES[last_feature])
        self._out_features = [key for key, stride in STRIDES.items() if stride <= STRIDES[last_feature]]
        strides = self.extractor.feature_info.reduction()
        channels = self.extractor.feature_info.channels()
        self.patch_size = strides[0] if len(set(strides)) == 1 else 0
        self.native_strides = [16] * len(strides) if self.patch_size else strides
        self.indices = {
            key: min(range(len(strides)), key=lambda index: (abs(strides[index] - STRIDES[key]), -index))
            for key in self._out_features
        }
        self.shapes = {key: ShapeSpec(channels[index], stride=STRIDES[key]) for key, index in self.indices.items()}
        self.train()

    def output_shape(self) -> dict[str, ShapeSpec]:
        return self.shapes

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        return self

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        """(N, 3, H, W), with H and W multiples of the last stride, to maps of (N, C, H / stride, W / stride)."""
        height, width = x.shape[2:]
        if self.patch_size not in (0, 16):  # one patch for every 16 pixels
            x = F.interpolate(x, (height // 16 * self.patch_size, width // 16 * self.patch_size), mode="bilinear")
        outputs = self.extractor(x)
        features = {}
        is_channels_last = getattr(self.extractor, "output_fmt", None) == "NHWC"
        for key, index in self.indices.items():
            feature = outputs[index] if is_channels_last else outputs[index].permute(0, 2, 3, 1)
            feature = F.layer_norm(feature, [self.shapes[key].channels]).permute(0, 3, 1, 2)
            if self.native_strides[index] != STRIDES[key]:
                feature = F.interpolate(feature, (height // STRIDES[key], width // STRIDES[key]), mode="bilinear")
            features[key] = feature
        return features


def build_timm_fpn(name: str, in_features: Sequence[str], out_channels: int, norm: str, fuse_type: str) -> FPN:
    """An FPN over `in_features` of timm's model `name`. Over "res5" it adds "p6", as Detectron2's does."""
    top_block = LastLevelMaxPool() if in_features[-1] == "res5" else None
    bottom_up = TimmBackbone(name, in_features[-1])
    return FPN(bottom_up, in_features, out_channels, norm=norm, top_block=top_block, fuse_type=fuse_type)
