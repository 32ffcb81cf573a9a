_BASE_: [base.yaml, ../../methods/da-faster.yaml]
OUTPUT_DIR: output/kitti-cityscapes/da-faster
