# DA-Faster (Chen et al., CVPR 2018): image and instance alignment, kept consistent.
DA:
  IMAGE: {ENABLED: true}
  INSTANCE: {ENABLED: true}
  CONSISTENCY: {ENABLED: true}
