# The cpu preset on ResNet-18. It is slower and less accurate, but stock Detectron2 builds it without timm.
_BASE_: cpu.yaml
MODEL:
  WEIGHTS: timm://resnet18.tv_in1k
  BACKBONE:
    NAME: build_short_resnet_fpn_backbone
    TIMM_NAME: ""
  FPN:
    IN_FEATURES: [res3, res4]
    NORM: ""
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
    OUT_FEATURES: [res2, res3, res4]
SOLVER:
  OPTIMIZER: AdamW
