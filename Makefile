PYTHON ?= python3
WERROR ?= OFF

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
DEPENDENCIES := $(VENV)/.dependencies
UNFINISHED := $(VENV)/.unfinished
INSTALLED := $(VENV)/.installed-werror-$(WERROR)
CPP_FILES := $(shell find native -name '*.cpp' -o -name '*.h')

.PHONY: install demo test lint format

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/feedline demo

# A file stays on one worker, so that its fixtures are built once.
test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: $(DEPENDENCIES)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: $(DEPENDENCIES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

# pip takes a half-written package for an installed one, so an unfinished environment is started again.
$(DEPENDENCIES): pyproject.toml
	if [ -e $(UNFINISHED) ] || [ ! -x $(BIN)/pip ]; then $(PYTHON) -m venv --clear $(VENV); fi
	touch $(UNFINISHED)
	$(PIP) install --quiet 'pip>=26.2'
	$(PIP) install --group dev
	$(PIP) install --no-build-isolation --only-deps .
	mv $(UNFINISHED) $@
	touch $@

# Only what changed under native/ is compiled again. Python files are used where they lie.
$(INSTALLED): $(DEPENDENCIES) CMakeLists.txt $(shell find native)
	rm -f $(VENV)/.installed-*
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --no-deps --no-build-isolation --editable . \
		--config-settings build-dir=build/editable --config-settings cmake.define.FEEDLINE_WERROR=$(WERROR)
	touch $@
