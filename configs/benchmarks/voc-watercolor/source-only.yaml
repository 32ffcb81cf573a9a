_BASE_: [base.yaml, ../../methods/source-only.yaml]
OUTPUT_DIR: output/voc-watercolor/source-only
