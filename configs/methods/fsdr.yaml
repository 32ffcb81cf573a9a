# FSDR with fixed rings (Huang et al., CVPR 2021). It needs no target images.
INPUT:
  FSDR: {ENABLED: true}
