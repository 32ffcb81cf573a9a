_BASE_: [base.yaml, ../../methods/da-faster-icr-ccr.yaml]
OUTPUT_DIR: output/voc-watercolor/da-faster-icr-ccr
