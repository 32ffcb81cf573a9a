# The papers' detector for Clipart1k and Watercolor.
_BASE_: ../paper.yaml
MODEL:
  WEIGHTS: timm://resnet101.tv_in1k
  RESNETS:
    DEPTH: 101
    OUT_FEATURES: [res2, res4]
  ROI_HEADS:
    NAME: DARes5ROIHeads
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 7
