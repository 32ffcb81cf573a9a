_BASE_: [base.yaml, ../../methods/da-faster-icr-ccr.yaml]
OUTPUT_DIR: output/voc-clipart/da-faster-icr-ccr
