# Strong-weak alignment with image-level categorical regularization.
_BASE_: sw.yaml
DA:
  ICR: {ENABLED: true}
