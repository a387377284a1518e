PYTHON ?= python3
VENVS ?= .venv
# Set it to nothing to benchmark without PyTorch and FBGEMM, or to a Python that has them.
TORCH_PYTHON ?= $(VENVS)/torch/bin/python

# Environments are installed without bytecode, so Python has to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

# XLA's compiler allocates a great deal, so tests are faster with mimalloc.
MIMALLOC = $(firstword $(wildcard /usr/lib/*/libmimalloc.so.*))
PYTEST = LD_PRELOAD=$(MIMALLOC) $(<D)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal
# The tests that depend on JAX's version: on its private API, on the programs that it traces, or on
# what XLA makes of them.
BY_VERSION = -m 'not slow' tests/jit tests/sparsify tests/test_lazy.py tests/test_per_row.py \
	tests/aggregate/test_all_mean.py tests/catch_up/test_random_chains.py \
	tests/engine/test_memory.py tests/engine/test_repeats.py \
	tests/kernels/test_donation.py tests/kernels/test_sharded.py \
	tests/host/test_training.py tests/exchange/test_training.py::test_random_cases
# Those that use `jax.checkpoint` or `jax.custom_vjp`, for which JAX is trying out new designs.
WITH_RULES = checkpoint or custom or recomputed or remat or chunked or itself

.PHONY: demo test test-slow test-kernels test-oldest test-latest lint bench quality gpu-check

demo: $(VENVS)/demo/ready
	$(VENVS)/demo/bin/python -m examples.wordnet $(ARGS)

test: $(VENVS)/test/ready
	$(PYTEST) -m 'not slow and not cuda_compiler' $(ARGS)

test-slow: $(VENVS)/test/ready
	$(PYTEST) -m slow --ignore=tests/kernels/test_lowering.py $(ARGS)

# Compiles for GPUs that are not there, and runs their PTX on the CPU. It needs Linux. The A100 is
# compiled for with the oldest JAX that has our kernels.
test-kernels: $(VENVS)/test-kernels/ready $(VENVS)/test-kernels-oldest/ready
	OLDEST_JAX_PYTHON=$(abspath $(VENVS))/test-kernels-oldest/bin/python \
		$(PYTEST) tests/kernels/test_machine_code.py $(ARGS)

test-oldest: $(VENVS)/test-oldest/ready
	$(PYTEST) $(BY_VERSION) $(ARGS)

# Flax NNX does not import on the latest JAX. Bags are compiled on it by `test-kernels`.
test-latest: $(VENVS)/test-latest/ready
	$(PYTEST) $(BY_VERSION) --ignore=tests/sparsify/test_frameworks.py \
		--ignore=tests/sparsify/test_bags.py $(ARGS)
	$(PYTEST) tests/kernels/test_lowering.py $(ARGS)
	JAX_REMAT3=1 JAX_CUSTOM_VJP3=1 $(PYTEST) tests/sparsify -k '$(WITH_RULES)' \
		--ignore=tests/sparsify/test_frameworks.py $(ARGS)

lint: $(VENVS)/test/ready
	$(VENVS)/test/bin/ruff check .
	$(VENVS)/test/bin/ruff format --check .
	$(VENVS)/test/bin/mypy

bench: $(VENVS)/bench/ready $(filter $(VENVS)/%,$(TORCH_PYTHON))
	JAX_PLATFORMS=cpu TORCH_PYTHON=$(TORCH_PYTHON) $(VENVS)/bench/bin/python -m benchmarks $(ARGS)

quality: $(VENVS)/bench/ready
	$(VENVS)/bench/bin/python -m benchmarks.quality $(ARGS)

# Installs nothing: PYTHON must already have JAX for the card, Optax and chex.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# One environment for each dependency group of pyproject.toml.
.PRECIOUS: $(VENVS)/%/ready
$(VENVS)/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --upgrade 'pip>=25.1'
	$(@D)/bin/pip install --quiet --no-compile --editable . --group $*
	$(if $(filter test-kernels%,$*),$(@D)/bin/pip install --quiet --no-deps nvidia-cuda-nvcc nvidia-nvvm)
	touch $@

$(VENVS)/torch/bin/python:
	$(PYTHON) -m venv $(VENVS)/torch
	$(@D)/pip install --quiet torch==2.13.0 'fbgemm-gpu-cpu==1.8.*' numpy || { rm $@; false; }
