_BASE_: [base.yaml, ../../methods/sw-icr-instance.yaml]
OUTPUT_DIR: output/cityscapes-bdd100k/sw-icr-instance
