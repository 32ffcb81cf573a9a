# The papers' protocol, which the vgg16 and r101-c4 presets share. The DA keys' defaults are the papers' too.
_BASE_: base.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[128, 256, 512]]
  RPN:
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    NMS_THRESH_TEST: 0.3
    SCORE_THRESH_TEST: 0.0
INPUT:
  MIN_SIZE_TRAIN: [600]
  MAX_SIZE_TRAIN: 1200
  MIN_SIZE_TEST: 600
  MAX_SIZE_TEST: 1200
SOLVER:
  IMS_PER_BATCH: 1
  BASE_LR: 0.001
  MAX_ITER: 70000
  STEPS: [50000]
  WARMUP_ITERS: 0
TEST:
  METRIC: voc07
DA:
  LOCAL: {CONTEXT: true}
  GLOBAL: {CONTEXT: true}
