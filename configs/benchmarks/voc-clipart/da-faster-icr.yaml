_BASE_: [base.yaml, ../../methods/da-faster-icr.yaml]
OUTPUT_DIR: output/voc-clipart/da-faster-icr
