_BASE_: [base.yaml, ../../methods/da-faster-icr-ccr.yaml]
OUTPUT_DIR: output/cityscapes-bdd100k/da-faster-icr-ccr
