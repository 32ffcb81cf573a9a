_BASE_: [base.yaml, ../../methods/auto.yaml]
OUTPUT_DIR: output/cityscapes-foggy-all/auto
