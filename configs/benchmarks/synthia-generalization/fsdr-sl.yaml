_BASE_: [base.yaml, ../../methods/fsdr-sl.yaml]
OUTPUT_DIR: output/synthia-generalization/fsdr-sl
