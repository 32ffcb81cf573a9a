_BASE_: [base.yaml, ../../methods/source-only.yaml]
OUTPUT_DIR: output/synthia-generalization/source-only
