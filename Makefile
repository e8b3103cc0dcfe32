PYTHON ?= python3
BIN := .venv/bin
PLAIN := .venv/.plain
INSTALLED := .venv/.installed
FLAX_MODELS := build/real_ports/.installed
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: parity real-ports test test-slow test-all docs lint constraints

parity: $(PLAIN)
	$(BIN)/gradtwin run

real-ports: $(INSTALLED) $(FLAX_MODELS)
	$(BIN)/python -m experiments.real_ports

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED) $(FLAX_MODELS)
	$(PYTEST) -m slow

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
