# For an x86-64 CPU. `make env` replaces "cpu*" with "cuda*" for a GPU, and omits MKL on other processors.
name: dafrcnn-ext
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python >=3.13  # the solver takes the newest that has a Detectron2 build
  - detectron2 0.6.* cpu*
  - pytorch >=2.9.1,<2.16 cpu*
  - libblas * *mkl  # the generic BLAS is much slower
  - click
  - filelock
  - imagecodecs
  - jinja2
  - lxml
  - matplotlib-base
  - msgspec
  - onnx
  - onnxruntime
  - onnxscript
  - pillow
  - pillow-heif
  - pot
  - py-opencv
  - pycocotools
  - pyyaml
  - safetensors
  - scipy
  - tabulate
  - tensorboard
  - tifffile
  - timm
  - tqdm
  # Installing the checkout, tests and lint
  - pip
  - setuptools
  - pytest
  - pytest-xdist
  - hypothesis
  - mypy
  - ruff
