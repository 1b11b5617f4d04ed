PYTHON ?= python3
WERROR ?= OFF
# Or each of the many processes that the tests start would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
BUILD_TOOLS := $(VENV)/.build-tools
ENVIRONMENT := $(VENV)/.finished
UNFINISHED := $(VENV)/.unfinished
BUILD := build/extension
EXTENSION := $(BUILD)/.built-werror-$(WERROR)
CPP_FILES := $(shell find native -name '*.cpp' -o -name '*.h')
FORMATTED := $(CPP_FILES) $(wildcard fuzz/native/*.cpp fuzz/native/*.h)

.PHONY: install servers demo test lint format fuzz races

# With --jobs, the extension compiles while torch unpacks.
install: $(ENVIRONMENT) $(EXTENSION)

servers:
	.ci/test-packages
	.ci/seaweedfs

demo: install
	$(BIN)/feedline demo

# A file stays on one worker, so that its fixtures are built once. torch's idle threads must not spin beside the other.
test: install servers
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

# For example: make fuzz TARGETS=jpeg FUZZ_SECONDS=1200
fuzz: install
	fuzz/run $(TARGETS)

races: install
	fuzz/races

lint: $(ENVIRONMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(ENVIRONMENT)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(FORMATTED)

# pip takes a half-written package for an installed one, so an unfinished environment is started again.
$(BUILD_TOOLS): pyproject.toml $(wildcard $(UNFINISHED))
	if [ -e $(UNFINISHED) ] || [ ! -x $(BIN)/pip ]; then $(PYTHON) -m venv --clear $(VENV); fi
	touch $(UNFINISHED)
	$(PIP) install --quiet 'pip>=25.1'
	$(PIP) install --quiet --group build
	mv $(UNFINISHED) $@
	touch $@

# Editable by a plain .pth file: the import hook of `pip install -e` would hide the build that .ci/sanitize tests.
$(ENVIRONMENT): $(BUILD_TOOLS)
	touch $(UNFINISHED)
	$(PIP) install --group dev --no-compile
	$(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true  # on all cores; some packages ship files for other Pythons
	$(PIP) install --no-build-isolation . -C wheel.cmake=false -C wheel.exclude=feedline/
	echo "$(CURDIR)/src" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/feedline.pth"
	mv $(UNFINISHED) $@
	touch $@

# Built into src/feedline. If that gave nothing (no compiler), the next make tries again.
$(EXTENSION): $(BUILD_TOOLS) CMakeLists.txt $(CPP_FILES)
	rm -f $(BUILD)/.built-* src/feedline/_native*.so
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DFEEDLINE_WERROR=$(WERROR) \
		-DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	MAKEFLAGS= $(BIN)/cmake --build $(BUILD)
	$(BIN)/cmake --install $(BUILD) --prefix "$(CURDIR)/src"
	if [ -e src/feedline/_native*.so ]; then touch $@; else rm -r $(BUILD); fi
