_BASE_: [base.yaml, ../../methods/sw-icr.yaml]
OUTPUT_DIR: output/voc-watercolor/sw-icr
