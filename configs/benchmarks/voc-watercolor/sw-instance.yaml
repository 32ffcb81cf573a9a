_BASE_: [base.yaml, ../../methods/sw-instance.yaml]
OUTPUT_DIR: output/voc-watercolor/sw-instance
