# Strong local and weak global alignment (Saito et al., CVPR 2019).
DA:
  LOCAL: {ENABLED: true}
  GLOBAL: {ENABLED: true}
