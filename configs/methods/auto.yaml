# The default: mosaics of varied source images in the target's colours, averaged weights, and self-training on the
# target at its measured scale. With no target, the parts that need one stay idle.
MODEL:
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 256  # a mosaic holds more objects than a plain image
INPUT:
  SCALE_JITTER: 1.3
  MOSAIC: 2
  DISTORTION: 0.5
  INVERSION: 0.25
  CLASS_BALANCE: 0.5
  TARGET_COLOURS: 0.5
SOLVER:
  LR_SCHEDULER_NAME: WarmupMultiStepLR  # without STEPS, a constant rate: the averaging does the work of a decay
FIT:
  TARGET_SCALE: true
TEACHER:
  ENABLED: true
  SELF_TRAIN: true
