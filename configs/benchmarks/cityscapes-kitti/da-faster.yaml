_BASE_: [base.yaml, ../../methods/da-faster.yaml]
OUTPUT_DIR: output/cityscapes-kitti/da-faster
