_BASE_: [base.yaml, ../../methods/sw-icr-ccr.yaml]
OUTPUT_DIR: output/cityscapes-kitti/sw-icr-ccr
