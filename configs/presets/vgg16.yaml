# The papers' detector for Cityscapes, BDD100k, KITTI and Sim10k.
_BASE_: ../paper.yaml
MODEL:
  WEIGHTS: timm://vgg16.tv_in1k
  BACKBONE:
    NAME: build_vgg16_backbone
    FREEZE_AT: 2
  RPN:
    IN_FEATURES: [block5]
  ROI_HEADS:
    IN_FEATURES: [block5]
    BATCH_SIZE_PER_IMAGE: 256
  ROI_BOX_HEAD:
    NAME: VGG16BoxHead
    FC_DIM: 4096
    POOLER_RESOLUTION: 7
SOLVER:
  WEIGHT_DECAY: 0.0005
DA:
  EARLY_FEATURE: block3
  LAST_FEATURE: block5
