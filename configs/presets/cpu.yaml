# A small detector that learns in minutes on two cores: ConvNeXt-Atto under a thin two-level FPN.
_BASE_: ../base.yaml
MODEL:
  WEIGHTS: timm://convnext_atto.d2_in1k
  BACKBONE:
    NAME: build_timm_fpn_backbone
    TIMM_NAME: convnext_atto.d2_in1k
    FREEZE_AT: 0  # with a frozen stem, the one thin stage under the local discriminator aligns too little
  FPN:
    IN_FEATURES: [res3, res4, res5]  # res5 has no heads of its own: it gives the finer levels context
    NORM: GN
    OUT_CHANNELS: 96
  ANCHOR_GENERATOR:
    SIZES: [[12, 20, 34], [56, 96, 160]]
  RPN:
    IN_FEATURES: [p3, p4]
    PRE_NMS_TOPK_TRAIN: 600
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 96
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    FC_DIM: 256
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 1
INPUT:
  MIN_SIZE_TRAIN: [256]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 512
  CROP_TARGET: true
DATASETS:
  TARGET_LIMIT: 6400  # what the longest fitted run can draw
DATALOADER:
  NUM_WORKERS: 0  # a worker would take a core from the model
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  TRUNK_LR_FACTOR: 0.15  # at the heads' rate, the trunk forgets the pretrained features that transfer
  WEIGHT_DECAY: 0.05
  LR_SCHEDULER_NAME: WarmupCosineLR
  MAX_ITER: 750
  STEPS: []
  WARMUP_ITERS: 50
  CHECKPOINT_PERIOD: 250
FIT:
  EPOCHS: 4
  STEP_RANGE: [800, 3200]
TEACHER:
  # The detector is still improving on the source halfway through so short a run, and the student ends little better
  # than its labels. So they are made late, and once.
  BURN_IN: 0.75
  ROUNDS: 1
  DOUBT: 0.45  # no later round can restore an object that is taught as background
DA:
  RAMP: 0.3
  IMAGE: {DIMS: [128]}
  INSTANCE: {DIMS: [256, 256]}
  LOCAL: {DIMS: [64, 32], REVERSAL: 0.5, LR_BOOST: 4.0}
  GLOBAL: {DIMS: [128, 64, 64]}
