_BASE_: [base.yaml, ../../methods/sw.yaml]
OUTPUT_DIR: output/cityscapes-foggy/sw
