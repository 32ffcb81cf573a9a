_BASE_: [base.yaml, ../../methods/source-only.yaml]
OUTPUT_DIR: output/cityscapes-bdd100k/source-only
