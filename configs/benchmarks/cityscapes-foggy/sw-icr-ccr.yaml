_BASE_: [base.yaml, ../../methods/sw-icr-ccr.yaml]
OUTPUT_DIR: output/cityscapes-foggy/sw-icr-ccr
