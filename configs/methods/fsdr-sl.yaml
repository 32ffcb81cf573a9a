# FSDR with spectrum learning: the detector picks the rings of each image while it trains.
_BASE_: fsdr.yaml
INPUT:
  FSDR: {LEARN_RINGS: true}
