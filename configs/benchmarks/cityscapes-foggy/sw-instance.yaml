_BASE_: [base.yaml, ../../methods/sw-instance.yaml]
OUTPUT_DIR: output/cityscapes-foggy/sw-instance
