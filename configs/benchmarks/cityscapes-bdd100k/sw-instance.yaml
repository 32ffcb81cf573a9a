_BASE_: [base.yaml, ../../methods/sw-instance.yaml]
OUTPUT_DIR: output/cityscapes-bdd100k/sw-instance
