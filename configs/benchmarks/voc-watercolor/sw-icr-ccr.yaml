_BASE_: [base.yaml, ../../methods/sw-icr-ccr.yaml]
OUTPUT_DIR: output/voc-watercolor/sw-icr-ccr
