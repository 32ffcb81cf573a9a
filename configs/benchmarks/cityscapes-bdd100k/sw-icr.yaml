_BASE_: [base.yaml, ../../methods/sw-icr.yaml]
OUTPUT_DIR: output/cityscapes-bdd100k/sw-icr
