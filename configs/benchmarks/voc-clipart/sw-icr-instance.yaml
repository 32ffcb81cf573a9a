_BASE_: [base.yaml, ../../methods/sw-icr-instance.yaml]
OUTPUT_DIR: output/voc-clipart/sw-icr-instance
