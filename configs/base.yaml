# What every preset shares. The pixel statistics and ResNet layout are those of timm's ImageNet weights.
MODEL:
  META_ARCHITECTURE: DomainAdaptiveRCNN
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    FREEZE_AT: 1  # res2 must train: the local discriminator reads it
  RESNETS:
    STRIDE_IN_1X1: false
  ROI_HEADS:
    NAME: DAStandardROIHeads
INPUT:
  FORMAT: RGB
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false  # an image with no objects teaches background
