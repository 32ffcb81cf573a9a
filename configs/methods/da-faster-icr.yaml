# DA-Faster with image-level categorical regularization.
_BASE_: da-faster.yaml
DA:
  ICR: {ENABLED: true}
