_BASE_: [base.yaml, ../../methods/source-only.yaml]
OUTPUT_DIR: output/sim10k-cityscapes/source-only
