# For a second Python, name a second environment: make test PYTHON=python3.13 VENV=.venv-3.13
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist worksteal
QUICK := -m "not heavy and not slow and not weights"
# The other versions of JAX also get the heavy tests, which compile the most.
QUICK_AND_HEAVY := -m "not slow and not weights"
# With an NVIDIA driver present, the tests and benchmarks get JAX's CUDA build.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '"jax[cuda13]"')
# The tests start many processes, and each would otherwise compile the same Python files again.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo example test test-all test-without-torch test-newest-jax test-newest-tunix
.PHONY: test-models test-gpu-compile lint bench bench-models api notebooks

demo: $(VENV)/.base
	$(BIN)/python -m jaxpack $(if $(FILE),"$(FILE)")

example: $(VENV)/.example
	$(BIN)/python -m examples.finetune $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(QUICK) $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/python $(PYTEST) $(ARGS)

# The JAX and Flax that `pip install .` brings. It spares the download of torch.
test-without-torch: $(VENV)-without-torch/.test
	$(<D)/bin/python $(PYTEST) $(QUICK_AND_HEAVY) $(ARGS)

# The newest JAX for this Python, past the bound that Flax needs, so with neither Flax nor torch.
test-newest-jax: $(VENV)-newest-jax/.test
	$(<D)/bin/python -m pip uninstall --quiet --quiet --yes flax
	$(<D)/bin/python $(INSTALL) --upgrade --no-warn-conflicts jax $(CUDA)
	$(<D)/bin/python $(PYTEST) $(QUICK_AND_HEAVY) $(ARGS)

# `packed` on models from tunix, keras-hub and other packages, and in their trainers.
test-models: $(VENV)-models/.models
	$(<D)/bin/python $(PYTEST) tests/jaxpack/transform/test_*models.py tests/jaxpack/trainers \
		"tests/test_docs.py::test_examples[trainers.md]" $(ARGS)

# The newest tunix needs Python 3.12 or later, and brings a JAX of its own.
test-newest-tunix: $(VENV)-newest-tunix/.tunix
	$(<D)/bin/python $(PYTEST) tests/jaxpack/trainers/test_tunix*.py $(ARGS)

# Compiles the CUDA kernels and `packed` for H100s. It needs x86-64 Linux, but no GPU.
test-gpu-compile: $(VENV)-gpu-compile/.gpu-compile
	$(<D)/bin/python $(PYTEST) tests/gpu_compile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-models: $(VENV)-models/.models
	$(<D)/bin/python $(INSTALL) --editable ".[torch,plot]"
	$(<D)/bin/python -m benchmarks $(or $(ARGS),unchanged in_tunix fit)

api: $(VENV)/.dev
	$(BIN)/pdoc --docformat google --output-directory $(or $(OUT),docs/api) \
		jaxpack jaxpack.data jaxpack.nn jaxpack.plot jaxpack.testing jaxpack.trainers \
		torch_bridge torch_bridge.bert_padding torch_bridge.hf torch_bridge.npu

notebooks: $(VENV)/.dev
	$(BIN)/jupyter execute --inplace --NbClientApp.log_level=WARN notebooks/*.ipynb

.PRECIOUS: %/bin/python
%/bin/python:
	$(PYTHON) -m venv $*

%/.base: pyproject.toml constraints.txt | %/bin/python
	$*/bin/python $(INSTALL) --editable .
	touch $@

%/.example: pyproject.toml constraints.txt | %/bin/python
	$*/bin/python $(INSTALL) --editable ".[example]" $(CUDA)
	touch $@

%/.test: pyproject.toml constraints.txt | %/bin/python
	$*/bin/python $(INSTALL) --no-compile --editable ".[plot,example,test]" $(CUDA)
	touch $@

%/.models: pyproject.toml constraints.txt | %/bin/python
	$*/bin/python $(INSTALL) --no-compile --editable ".[models,test]" $(CUDA)
	touch $@

%/.tunix: pyproject.toml | %/bin/python
	$*/bin/python -m pip install --quiet --no-compile --editable ".[test]" "google-tunix>=0.1.8" $(CUDA)
	touch $@

# XLA's CUDA compiler and ptxas, without the several GB of libraries that only running needs.
%/.gpu-compile: pyproject.toml constraints.txt | %/bin/python
	$*/bin/python $(INSTALL) --no-compile --editable ".[test]" "jax[cuda12-local]" nvidia-cuda-nvcc-cu12
	touch $@

%/.dev: pyproject.toml constraints.txt | %/bin/python
	$*/bin/python $(INSTALL) --editable ".[torch,transformers,plot,example,dev]" $(CUDA)
	touch $@ $*/.base $*/.example
