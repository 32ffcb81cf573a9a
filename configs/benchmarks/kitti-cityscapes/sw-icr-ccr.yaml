_BASE_: [base.yaml, ../../methods/sw-icr-ccr.yaml]
OUTPUT_DIR: output/kitti-cityscapes/sw-icr-ccr
