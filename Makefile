PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# auto takes PyTorch's CPU build where there is no NVIDIA GPU; or cpu, or pypi, which has CUDA.
TORCH ?= auto
INSTALL := $(BIN)/python scripts/install.py --torch $(TORCH) $(TORCH_INDEX:%=--torch-index %)
# Two workers with a thread each: more threads than cores make torch many times slower.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# The tests import few of the installed modules. Python compiles those, and keeps the result.
unexport PYTHONDONTWRITEBYTECODE

# What `check` needs on a host that has torch and torchvision, and so numpy and pillow.
KIT_PYTHON ?= 3.12
KIT_ARCH ?= x86_64
KIT_PACKAGES := cachetools greenlet llguidance platformdirs psutil pydantic-settings requests rich transformers typer webencodings
# Their own requirements would bring in torch, av, and docopt, which has no wheel.
KIT_PACKAGES_ALONE := accelerate num2words qwen-vl-utils
KIT_DOWNLOAD := $(PYTHON) -m pip download --quiet --dest gpu-kit --constraint requirements.txt \
	--only-binary :all: --python-version $(KIT_PYTHON) \
	$(foreach glibc,2014 _2_17 _2_24 _2_27 _2_28 _2_31,--platform manylinux$(glibc)_$(KIT_ARCH))

.PHONY: run install test quick lint browser system-browser ocr gpu-kit

run: install  ## Serve the page. Flags go in ARGS="--port 8000".
	$(BIN)/vlm-demo serve $(ARGS)

install: $(VENV)/.installed ocr

test: $(VENV)/.dev browser ocr  ## Everything, with real weights and a browser.
	$(PYTEST) $(ARGS)

quick: $(VENV)/.dev  ## No downloads and no browser.
	$(PYTEST) -m "not slow" $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-kit:  ## Wheels for `check` on an offline host; see docs/performance.md.
	rm -rf gpu-kit
	$(KIT_DOWNLOAD) $(KIT_PACKAGES)
	$(KIT_DOWNLOAD) --no-deps $(KIT_PACKAGES_ALONE)
	rm gpu-kit/numpy-*.whl
	@du -sh gpu-kit

browser: $(VENV)/.dev system-browser
	@sh scripts/install_browser.sh $(BIN)

system-browser: ocr  # one apt at a time
	@sh scripts/install_browser.sh

ocr:  ## Tesseract, for Cyrillic, Korean and Arabic scans.
	@sh scripts/install_ocr.sh

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "vlm-demo needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: requirements.txt pyproject.toml | $(BIN)/pip
	$(INSTALL) --no-compile --editable '.[dev]'
	touch $@ $(VENV)/.installed
