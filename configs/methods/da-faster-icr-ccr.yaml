# DA-Faster with both categorical regularizers (Xu et al., CVPR 2020).
_BASE_: da-faster-icr.yaml
DA:
  CCR: {ENABLED: true}
