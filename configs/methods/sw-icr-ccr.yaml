# Strong-weak alignment with both categorical regularizers (Xu et al., CVPR 2020).
_BASE_: sw-icr-instance.yaml
DA:
  CCR: {ENABLED: true}
