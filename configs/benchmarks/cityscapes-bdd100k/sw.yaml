_BASE_: [base.yaml, ../../methods/sw.yaml]
OUTPUT_DIR: output/cityscapes-bdd100k/sw
