# What dafrcnn adapt puts on top of the method when it continues a run with --labelled-target.
FIT:
  STEP_FRACTION: 0.16  # a step has half as many images again, so this takes under a third of the time
  TARGET_SCALE: false  # the labels teach the objects' size at the run's own scale
TEACHER:
  MEMORY: 0.25  # a short run needs a larger part of its steps for a steady average
  BURN_IN: 0.5
  ROUNDS: 1
  CHECKS: 1  # true labels deflate the confidence that self-training inflated, so a lower score is no sign of harm
