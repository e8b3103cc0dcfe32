PYTHON ?= python3
BIN := .venv/bin
PLAIN := .venv/.plain
INSTALLED := .venv/.installed
FLAX_MODELS := build/real_ports/.installed
KERNELS := build/kernels/.installed
# Most of the installed modules are never imported, and pip would compile them all, on one core.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
INSTALL := $(PIP_INSTALL) --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# Most tests spend their time compiling, so they run without XLA's optimisations. These keep them.
OPTIMIZED := $(shell grep -rl 'mark.optimized' --include '*.py' tests)
QUICK_XLA := --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 \
	--xla_cpu_use_fusion_emitters=false

# Else each of the tests' many processes compiles the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: parity real-ports kernel-study gpu-check test test-slow test-all docs lint constraints

parity: $(PLAIN)
	$(BIN)/gradtwin run

real-ports: $(INSTALLED) $(FLAX_MODELS)
	$(BIN)/python -m experiments.real_ports

kernel-study: $(INSTALLED) $(KERNELS)
	$(BIN)/python -m experiments.kernel_study

# In the Python that it is given, which must have the extras cuda, experiments and bench.
gpu-check:
	$(PYTHON) -m experiments.gpu_check

test: $(INSTALLED)
	XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) -m "not slow and not optimized"
	$(PYTEST) -m "not slow and optimized" $(OPTIMIZED)

test-slow: $(INSTALLED) $(FLAX_MODELS) $(KERNELS)
	XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) -m "slow and not optimized"
	$(PYTEST) -m "slow and optimized" $(OPTIMIZED)

test-all: test test-slow

docs: $(INSTALLED)
	$(BIN)/mkdocs build

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Records the environment's versions. A local suffix such as +cpu would not resolve elsewhere.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(PLAIN): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

$(INSTALLED): $(PLAIN)
	$(INSTALL) '.[dev]'
	touch $@

# In a folder of its own, since everything else needs transformers 5.
$(FLAX_MODELS): experiments/real_ports/requirements.txt | $(PLAIN)
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --target $(@D) --requirement $<
	touch $@

$(KERNELS): experiments/kernel_study/requirements.txt | $(PLAIN)
	rm -rf $(@D)
	$(PIP_INSTALL) --no-deps --target $(@D) --requirement $<
	touch $@
