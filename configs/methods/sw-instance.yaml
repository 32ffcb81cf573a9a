# Strong-weak alignment with the plain instance discriminator.
_BASE_: sw.yaml
DA:
  INSTANCE: {ENABLED: true}
