_BASE_: [base.yaml, ../../methods/sw.yaml]
OUTPUT_DIR: output/sim10k-cityscapes/sw
