# Strong-weak alignment with ICR and the plain instance discriminator.
_BASE_: sw-icr.yaml
DA:
  INSTANCE: {ENABLED: true}
