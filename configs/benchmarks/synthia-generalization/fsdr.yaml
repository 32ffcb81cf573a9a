_BASE_: [base.yaml, ../../methods/fsdr.yaml]
OUTPUT_DIR: output/synthia-generalization/fsdr
