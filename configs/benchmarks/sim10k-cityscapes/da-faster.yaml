_BASE_: [base.yaml, ../../methods/da-faster.yaml]
OUTPUT_DIR: output/sim10k-cityscapes/da-faster
