PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests start many processes, and each would otherwise compile the same Python files again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses 2 --dist worksteal
# With an NVIDIA driver present, the tests and benchmarks get JAX's CUDA build.
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo '"jax[cuda13]"')

.PHONY: demo example test test-all lint bench api notebooks

demo: .venv/.base
	$(BIN)/python -m jaxpack $(if $(FILE),"$(FILE)")

example: .venv/.example
	$(BIN)/python -m examples.finetune $(ARGS)

test: .venv/.dev
	$(PYTEST) -m "not slow and not weights" $(ARGS)

test-all: test
	$(PYTEST) -m "slow or weights" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

api: .venv/.dev
	$(BIN)/pdoc --docformat google --output-directory $(or $(OUT),docs/api) \
		jaxpack jaxpack.data jaxpack.nn jaxpack.plot jaxpack.testing \
		torch_bridge torch_bridge.bert_padding torch_bridge.hf torch_bridge.collate torch_bridge.npu

notebooks: .venv/.dev
	$(BIN)/jupyter execute --inplace --NbClientApp.log_level=WARN notebooks/*.ipynb

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.example: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[example]" $(CUDA)
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[torch,transformers,plot,example,dev]" $(CUDA)
	touch $@ .venv/.base .venv/.example
