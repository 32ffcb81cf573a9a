ENV := $(CURDIR)/.conda
BIN := $(ENV)/bin
# Conda packages expect their own programs first on the path, and none of the user's site-packages.
RUN := PATH="$(BIN):$$PATH" PYTHONNOUSERSITE=1
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(if $(shell command -v $(tool)),$(tool))))

# Which build of PyTorch and Detectron2: `make env DEVICE=cpu` or `DEVICE=cuda`. By default the one that is
# installed, else cuda if there is an NVIDIA driver. CONDA_OVERRIDE_CUDA declares a driver, as it does to conda.
INSTALLED_DEVICE := $(patsubst .conda/.solved-%,%,$(wildcard .conda/.solved-*))
DRIVER := $(or $(CONDA_OVERRIDE_CUDA),$(shell nvidia-smi -L 2>/dev/null | grep ^GPU))
DEVICE := $(or $(INSTALLED_DEVICE),$(if $(DRIVER),cuda,cpu))
ifeq ($(filter cpu cuda,$(DEVICE)),)
$(error DEVICE must be cpu or cuda; got '$(DEVICE)')
endif

# conda-forge has MKL for x86-64 alone.
SELECT_BUILDS := -e 's/ cpu\*/ $(DEVICE)*/' $(if $(filter x86_64,$(shell uname -m)),,-e '/\*mkl/d')
SPECIFICATION := .bootstrap/environment.yml
ifeq ($(CONDA),)
CREATE := python3 -m venv .bootstrap && .bootstrap/bin/pip install --quiet py-rattler pyyaml \
	&& .bootstrap/bin/python tools/create_env.py $(SPECIFICATION) "$(ENV)"
else
CREATE := $(CONDA) env create --yes --quiet --prefix "$(ENV)" --file $(SPECIFICATION)
endif
ADVICE_cuda := Build Detectron2 from source for the GPU (docs/install.md), or run 'make env DEVICE=cpu' for the CPU.

.PHONY: env demo test lint bench gpu-check

env: .conda/.installed
	@echo ".conda has the $(DEVICE) build of PyTorch and Detectron2." \
		$(if $(and $(DRIVER),$(filter cpu,$(DEVICE))),"To use this machine's GPU run 'make env DEVICE=cuda'.")

# If the new environment fails, the previous one is restored.
.conda/.solved-$(DEVICE): environment.yml
	@echo "Installing the $(DEVICE) build of PyTorch and Detectron2 from conda-forge."
	@rm -rf .bootstrap && mkdir .bootstrap && sed $(SELECT_BUILDS) environment.yml > $(SPECIFICATION)
	@if [ -e .conda ]; then mv .conda .bootstrap/previous; fi
	@$(CREATE) || { \
		rm -rf .conda; if [ -e .bootstrap/previous ]; then mv .bootstrap/previous .conda; fi; \
		echo "The $(DEVICE) build could not be installed. $(ADVICE_$(DEVICE))" >&2; exit 1; }
	@rm -rf .bootstrap && touch $@

.conda/.installed: .conda/.solved-$(DEVICE) setup.py dafrcnn_ext/__init__.py
	$(RUN) python -m pip install --quiet --no-deps --no-build-isolation --root-user-action ignore --editable .
	@touch $@

demo: env
	$(RUN) dafrcnn demo

# The test models are too small to gain from threads, so two processes run a file each.
test: env
	$(RUN) OMP_NUM_THREADS=1 python -m pytest --numprocesses 2 --dist loadfile

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: env
	$(RUN) python -m benchmarks.speed
	$(RUN) python -m benchmarks.speed r50-fpn vgg16 --precision float32
	$(RUN) python -m benchmarks.convergence
	$(RUN) python -m benchmarks.inference
	$(RUN) python -m benchmarks.tiles
	$(RUN) python -m benchmarks.step
	$(RUN) python -m benchmarks.loader
	$(RUN) python -m benchmarks.fsdr
	$(RUN) python -m benchmarks.datasets
	$(RUN) python -m benchmarks.wide
	$(RUN) python -m benchmarks.scaling

# For example: make gpu-check ARGS="--pair labelled.json photos/ photos-test.json"
gpu-check: env
	$(RUN) python -m benchmarks.gpu $(ARGS)
