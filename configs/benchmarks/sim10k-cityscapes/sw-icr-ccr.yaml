_BASE_: [base.yaml, ../../methods/sw-icr-ccr.yaml]
OUTPUT_DIR: output/sim10k-cityscapes/sw-icr-ccr
