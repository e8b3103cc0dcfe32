PYTHON ?= python3
BIN := .venv/bin
PLAIN := .venv/.plain
INSTALLED := .venv/.installed
FLAX_MODELS := build/real_ports/.installed
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal
# These tests spend most of their time compiling. The components' own keep XLA's optimisations.
SMALL := $(wildcard tests/parity/test_*.py tests/experiments/test_*.py) tests/test_docs.py
# The study's verdicts on saturated functions are those of XLA as it comes.
SMALL := $(filter-out %/test_gradcheck_study.py,$(SMALL))
QUICK_XLA := --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 \
	--xla_cpu_use_fusion_emitters=false

.PHONY: parity real-ports test test-slow test-all docs lint constraints

parity: $(PLAIN)
	$(BIN)/gradtwin run

real-ports: $(INSTALLED) $(FLAX_MODELS)
	$(BIN)/python -m experiments.real_ports

test: $(INSTALLED)
	XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) -m "not slow" $(SMALL)
	$(PYTEST) -m "not slow" $(addprefix --ignore ,$(SMALL))

test-slow: $(INSTALLED) $(FLAX_MODELS)
	XLA_FLAGS="$(QUICK_XLA)" $(PYTEST) -m slow $(SMALL)
	$(PYTEST) -m slow $(addprefix --ignore ,$(SMALL))

test-all: test test-slow

docs: $(INSTALLED)
	$(BIN)/mkdocs build --quiet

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
	$(BIN)/pip install --quiet --no-deps --target $(@D) --requirement $<
	touch $@
