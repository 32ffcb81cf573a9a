_BASE_: [base.yaml, ../../methods/da-faster-icr.yaml]
OUTPUT_DIR: output/cityscapes-foggy/da-faster-icr
