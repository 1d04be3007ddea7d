PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint bench docs clients

demo: $(VENV)/.run
	$(BIN)/cachewatch serve --demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses=auto $(ARGS)

quick: $(VENV)/.test
	$(BIN)/pytest --numprocesses=auto -m 'not slow' $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/python -m docs.tools.site

# Other people's Kubernetes clients, for the tests. They pin other versions than python-libjuju does. Needs Go.
clients:
	$(PYTHON) -c 'from benchmarks._harness import peer_python; peer_python("clients", "kubernetes>=37,<38", "kr8s", "kopf")'
	$(PYTHON) -c 'from benchmarks._harness import go_informer; go_informer()'

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@

$(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@
