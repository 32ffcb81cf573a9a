# What dafrcnn adapt puts on top of the method when it continues a run with no labelled images.
FIT:
  STEP_FRACTION: 0.3
TEACHER:
  LABELLING_BUDGET: 3.0
  # With no true labels to hold them up, the objects that are taught as background are forgotten.
  POSITIVE_RATIO: 0.75
  DOUBT: 0.45
