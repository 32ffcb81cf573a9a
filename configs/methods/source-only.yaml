# The baseline: a plain Faster R-CNN that never sees the target. Every DA switch is off by default.
VERSION: 2
