PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Two workers with a thread each: more threads than cores make torch many times slower.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: run test quick lint browser

run: $(VENV)/.installed  ## Serve the page. Flags go in ARGS="--port 8000".
	$(BIN)/vlm-demo serve $(ARGS)

test: $(VENV)/.dev browser  ## Everything, with real weights and a browser.
	$(PYTEST) $(ARGS)

quick: $(VENV)/.dev  ## No downloads and no browser.
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

browser: $(VENV)/.dev
	@sh scripts/install_browser.sh $(BIN)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "vlm-demo needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.dev: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ $(VENV)/.installed
