CUDNN_BENCHMARK: false
DA:
  CCR:
    ENABLED: false
  CONSISTENCY:
    ENABLED: false
    WEIGHT: 0.1
  EARLY_FEATURE: res2
  GLOBAL:
    CONTEXT: false
    DIMS:
    - 8
    ENABLED: false
    GAMMA: 5.0
    REVERSAL: 1.0
    WEIGHT: 1.0
  ICR:
    ENABLED: true
    WEIGHT: 1.0
  IMAGE:
    DIMS:
    - 8
    ENABLED: false
    REVERSAL: 0.1
    WEIGHT: 0.1
  INSTANCE:
    DIMS:
    - 8
    ENABLED: true
    REVERSAL: 0.1
    WEIGHT: 0.1
  LAST_FEATURE: res3
  LOCAL:
    CONTEXT: false
    DIMS:
    - 8
    ENABLED: false
    LR_BOOST: 4.0
    REVERSAL: 0.5
    WEIGHT: 1.0
  LR_FACTOR: 1.0
  RAMP: 0.3
DATALOADER:
  ASPECT_RATIO_GROUPING: true
  FILTER_EMPTY_ANNOTATIONS: false
  NUM_WORKERS: 0
  REPEAT_THRESHOLD: 0.0
  SAMPLER_TRAIN: TrainingSampler
DATASETS:
  CLASS_MAP: []
  PRECOMPUTED_PROPOSAL_TOPK_TEST: 1000
  PRECOMPUTED_PROPOSAL_TOPK_TRAIN: 2000
  PROPOSAL_FILES_TEST: []
  PROPOSAL_FILES_TRAIN: []
  TARGET:
  - /data/fog/train
  TARGET_LABELLED: []
  TEST:
  - /data/fog/test.json
  TRAIN:
  - /data/clear/train.json
FIT:
  ANCHORS: false
  DETECTIONS: false
  EPOCHS: 4
  IMAGE_SIZE: false
  MAX_SIDE: 2048
  SMALL_OBJECT: 16
  STEPS: false
  STEP_RANGE:
  - 750
  - 3000
  WINDOW: 1.25
GLOBAL:
  HACK: 1.0
INPUT:
  CROP:
    ENABLED: false
    SIZE:
    - 0.9
    - 0.9
    TYPE: relative_range
  CROP_TARGET: true
  DISTORTION: 0.5
  FORMAT: RGB
  FSDR:
    ENABLED: false
    LEARNED_COUNT: 34
    LEARN_RINGS: false
    PROBABILITY: 0.5
    REFERENCES: []
    RINGS: []
  MASK_FORMAT: polygon
  MAX_SIZE_TEST: 512
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 64
  MIN_SIZE_TRAIN:
  - 64
  MIN_SIZE_TRAIN_SAMPLING: choice
  MOSAIC: 2
  PASTE: 1
  RANDOM_FLIP: horizontal
  SCALE_JITTER: 1.3
  TARGET_COLOURS: 0.5
  WINDOW: 0
MODEL:
  ANCHOR_GENERATOR:
    ANGLES:
    - - -90
      - 0
      - 90
    ASPECT_RATIOS:
    - - 0.5
      - 1.0
      - 2.0
    NAME: DefaultAnchorGenerator
    OFFSET: 0.0
    SIZES:
    - - 12
      - 20
      - 34
    - - 56
      - 96
      - 160
  BACKBONE:
    FREEZE_AT: 1
    NAME: build_short_resnet_fpn_backbone
  CLASS_NAMES:
  - disc
  - square
  - triangle
  DEVICE: cpu
  FPN:
    FUSE_TYPE: sum
    IN_FEATURES:
    - res2
    - res3
    NORM: ''
    OUT_CHANNELS: 8
  KEYPOINT_ON: false
  LOAD_PROPOSALS: false
  MASK_ON: false
  META_ARCHITECTURE: DomainAdaptiveRCNN
  PANOPTIC_FPN:
    COMBINE:
      ENABLED: true
      INSTANCES_CONFIDENCE_THRESH: 0.5
      OVERLAP_THRESH: 0.5
      STUFF_AREA_LIMIT: 4096
    INSTANCE_LOSS_WEIGHT: 1.0
  PIXEL_MEAN:
  - 123.675
  - 116.28
  - 103.53
  PIXEL_STD:
  - 58.395
  - 57.12
  - 57.375
  PRECISION: float32
  PROPOSAL_GENERATOR:
    MIN_SIZE: 0
    NAME: RPN
  RESNETS:
    DEFORM_MODULATED: false
    DEFORM_NUM_GROUPS: 1
    DEFORM_ON_PER_STAGE:
    - false
    - false
    - false
    - false
    DEPTH: 50
    NORM: FrozenBN
    NUM_GROUPS: 1
    OUT_FEATURES:
    - res2
    - res3
    RES2_OUT_CHANNELS: 4
    RES5_DILATION: 1
    STEM_OUT_CHANNELS: 4
    STRIDE_IN_1X1: false
    WIDTH_PER_GROUP: 2
  RETINANET:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_WEIGHTS: &id002
    - 1.0
    - 1.0
    - 1.0
    - 1.0
    FOCAL_LOSS_ALPHA: 0.25
    FOCAL_LOSS_GAMMA: 2.0
    IN_FEATURES:
    - p3
    - p4
    - p5
    - p6
    - p7
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.4
    - 0.5
    NMS_THRESH_TEST: 0.5
    NORM: ''
    NUM_CLASSES: 80
    NUM_CONVS: 4
    PRIOR_PROB: 0.01
    SCORE_THRESH_TEST: 0.05
    SMOOTH_L1_LOSS_BETA: 0.1
    TOPK_CANDIDATES_TEST: 1000
  ROI_BOX_CASCADE_HEAD:
    BBOX_REG_WEIGHTS:
    - &id001
      - 10.0
      - 10.0
      - 5.0
      - 5.0
    - - 20.0
      - 20.0
      - 10.0
      - 10.0
    - - 30.0
      - 30.0
      - 15.0
      - 15.0
    IOUS:
    - 0.5
    - 0.6
    - 0.7
  ROI_BOX_HEAD:
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 2.0
    BBOX_REG_WEIGHTS: *id001
    CLS_AGNOSTIC_BBOX_REG: false
    CONV_DIM: 256
    FC_DIM: 16
    NAME: FastRCNNConvFCHead
    NORM: ''
    NUM_CONV: 0
    NUM_FC: 2
    POOLER_RESOLUTION: 3
    POOLER_SAMPLING_RATIO: 1
    POOLER_TYPE: ROIAlignV2
    SMOOTH_L1_BETA: 0.0
    TRAIN_ON_PRED_BOXES: false
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 8
    IN_FEATURES:
    - p2
    - p3
    IOU_LABELS:
    - 0
    - 1
    IOU_THRESHOLDS:
    - 0.5
    NAME: DAStandardROIHeads
    NMS_THRESH_TEST: 0.5
    NUM_CLASSES: 3
    POSITIVE_FRACTION: 0.25
    PROPOSAL_APPEND_GT: true
    SCORE_THRESH_TEST: 0.05
  ROI_KEYPOINT_HEAD:
    CONV_DIMS:
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    - 512
    LOSS_WEIGHT: 1.0
    MIN_KEYPOINTS_PER_IMAGE: 1
    NAME: KRCNNConvDeconvUpsampleHead
    NORMALIZE_LOSS_BY_VISIBLE_KEYPOINTS: true
    NUM_KEYPOINTS: 17
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  ROI_MASK_HEAD:
    CLS_AGNOSTIC_MASK: false
    CONV_DIM: 256
    NAME: MaskRCNNConvUpsampleHead
    NORM: ''
    NUM_CONV: 0
    POOLER_RESOLUTION: 14
    POOLER_SAMPLING_RATIO: 0
    POOLER_TYPE: ROIAlignV2
  RPN:
    BATCH_SIZE_PER_IMAGE: 256
    BBOX_REG_LOSS_TYPE: smooth_l1
    BBOX_REG_LOSS_WEIGHT: 1.0
    BBOX_REG_WEIGHTS: *id002
    BOUNDARY_THRESH: -1
    CONV_DIMS:
    - -1
    HEAD_NAME: StandardRPNHead
    IN_FEATURES:
    - p2
    - p3
    IOU_LABELS:
    - 0
    - -1
    - 1
    IOU_THRESHOLDS:
    - 0.3
    - 0.7
    LOSS_WEIGHT: 1.0
    NMS_THRESH: 0.7
    POSITIVE_FRACTION: 0.5
    POST_NMS_TOPK_TEST: 12
    POST_NMS_TOPK_TRAIN: 300
    PRE_NMS_TOPK_TEST: 600
    PRE_NMS_TOPK_TRAIN: 600
    SMOOTH_L1_BETA: 0.0
  SEM_SEG_HEAD:
    COMMON_STRIDE: 4
    CONVS_DIM: 128
    IGNORE_VALUE: 255
    IN_FEATURES:
    - p2
    - p3
    - p4
    - p5
    LOSS_WEIGHT: 1.0
    NAME: SemSegFPNHead
    NORM: GN
    NUM_CLASSES: 54
  WEIGHTS: ''
  WEIGHTS_CLASSES: []
OUTPUT_DIR: /data/run
RUN_FORMAT: 2
SEED: 0
SOLVER:
  ACCUMULATE: 1
  AMP:
    ENABLED: false
  BASE_LR: 0.01
  BIAS_LR_FACTOR: 1.0
  CHECKPOINTS_KEPT: 2
  CHECKPOINT_PERIOD: 250
  CLIP_GRADIENTS:
    CLIP_TYPE: value
    CLIP_VALUE: 1.0
    ENABLED: false
    NORM_TYPE: 2.0
  GAMMA: 0.1
  IMS_PER_BATCH: 2
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  MAX_ITER: 30
  MOMENTUM: 0.9
  NESTEROV: false
  OPTIMIZER: AdamW
  REFERENCE_WORLD_SIZE: 0
  STEPS: []
  TARGET_IMS_PER_BATCH: 0
  TRUNK_LR_FACTOR: 0.15
  WARMUP_FACTOR: 0.001
  WARMUP_ITERS: 2
  WARMUP_METHOD: linear
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: null
  WEIGHT_DECAY_NORM: 0.0
SPECTRUM:
  BATCH_SIZE: 32
  CLASSES: []
  CROPS_PER_CLASS: 100
  CROP_SIZE: 64
  EPOCHS: 2
  GROUPS:
  - - 0
    - 0
  - - 1
    - 1
  - - 2
    - 3
  - - 4
    - 7
  - - 8
    - 15
  - - 16
    - 31
  - - 32
    - 63
  LR: 0.0001
  MODEL: resnet18.tv_in1k
  PRETRAINED: true
  REPEATS: 3
TEACHER:
  BURN_IN: 0.667
  CHECKS: 3
  DOUBT: 0.2
  ENABLED: true
  MEMORY: 0.1
  SELF_TRAIN: true
  THRESHOLD: 0.8
  TOLERANCE: 0.1
TEST:
  AUG:
    ENABLED: false
    FLIP: true
    MAX_SIZE: 4000
    MIN_SIZES:
    - 400
    - 500
    - 600
    - 700
    - 800
    - 900
    - 1000
    - 1100
    - 1200
  DETECTIONS_PER_IMAGE: 100
  EVAL_PERIOD: 0
  EXPECTED_RESULTS: []
  KEYPOINT_OKS_SIGMAS: []
  METRIC: coco
  PRECISE_BN:
    ENABLED: false
    NUM_ITER: 200
VERSION: 2
VIS_PERIOD: 0
