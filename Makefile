PYTHON ?= python3
WERROR ?= OFF
DEVICE ?= cuda
# Without cached bytecode, each of the many processes that the tests start would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
BUILD_TOOLS := $(VENV)/.build-tools
PACKAGE := $(VENV)/.package
DEV_TOOLS := $(VENV)/.dev-tools
UNFINISHED := $(VENV)/.unfinished
BUILD := build/extension
EXTENSION := $(BUILD)/.built-werror-$(WERROR)
CPP_FILES := $(shell find native -name '*.cpp' -o -name '*.h')
FORMATTED := $(CPP_FILES) $(wildcard fuzz/native/*.cpp fuzz/native/*.h tests/kernels/*.cpp)
# This is quicker than pip, which compiles on one core. It may fail, since some packages ship files for other Pythons.
COMPILE_BYTECODE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib || true
# A file stays on one worker, so that its fixtures are built once. torch's idle threads must not spin beside the other.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

.PHONY: install test-packages seaweedfs old-pillows token-tools demo test test-slow test-versions gpu lint format fuzz races

# With --jobs, the extension compiles while torch unpacks.
install: $(DEV_TOOLS) $(EXTENSION)

test-packages seaweedfs:
	.ci/$@

# Lazy images are also compared with the oldest Pillow that is supported, and with the last that resizes width first.
old-pillows: build/pillow-10.1 build/pillow-12

build/pillow-%: | $(BUILD_TOOLS)
	$(PIP) install --quiet --no-deps --only-binary :all: --upgrade --target $@.partial 'pillow==$*.*'
	mv $@.partial $@

# These write the golden token files. They stand apart from the environment, and use its torch.
token-tools: build/token-tools

build/token-tools: | $(BUILD_TOOLS)
	$(PIP) install --quiet --no-deps --only-binary :all: --upgrade --target $@.partial \
		megatron-core==0.16.1 datatrove==0.10.1 humanize loguru
	mv $@.partial $@

demo: $(PACKAGE) $(EXTENSION)
	$(BIN)/feedline demo

test: install test-packages
	$(PYTEST) -m 'not slow'

test-slow: install test-packages seaweedfs old-pillows token-tools
	$(PYTEST) -m slow

# This needs no network once `make install` has run. DEVICE=cpu tries the same code at a tiny size, without a GPU.
# The first line is there because the tests would skip without a GPU, and so pass.
gpu: install
	$(BIN)/python -c 'import torch; torch.ones(1, device="$(DEVICE)")'
	$(BIN)/python -m pytest tests/runtime/test_gpu_delivery.py tests/integration/test_device_job.py
	$(BIN)/python benchmarks/gpu.py $(PHOTOS) --device $(DEVICE) \
		$(if $(filter cpu,$(DEVICE)),--batch-size 2 --files 32 --seconds 0.2 --rounds 1)

# This needs the oldest and the newest Python that are supported; .ci/versions says how to name them.
test-versions: test-packages
	status=0; for end in lowest newest; do .ci/versions $$end || status=$$?; done; exit $$status

# For example: make fuzz TARGETS=jpeg FUZZ_SECONDS=1200
fuzz: install
	fuzz/run $(TARGETS)

races: install
	fuzz/races

lint: $(DEV_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: $(DEV_TOOLS)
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

# This installs Feedline and its run-time dependencies, which is all that the demo needs. A plain .pth file makes it
# editable, since the import hook of `pip install -e` would hide the build that .ci/sanitize tests.
$(PACKAGE): $(BUILD_TOOLS)
	touch $(UNFINISHED)
	$(PIP) install --no-compile --group torch --no-build-isolation . -C wheel.cmake=false -C wheel.exclude=feedline/
	$(COMPILE_BYTECODE)
	echo "$(CURDIR)/src" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/feedline.pth"
	mv $(UNFINISHED) $@
	touch $@

$(DEV_TOOLS): $(PACKAGE)
	touch $(UNFINISHED)
	$(PIP) install --no-compile --group dev
	$(COMPILE_BYTECODE)
	mv $(UNFINISHED) $@
	touch $@

# The extension is built into src/feedline. If that gave nothing (no compiler), the next make tries again.
$(EXTENSION): $(BUILD_TOOLS) CMakeLists.txt $(CPP_FILES)
	rm -f $(BUILD)/.built-* src/feedline/_native*.so
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DFEEDLINE_WERROR=$(WERROR) \
		-DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python"
	MAKEFLAGS= $(BIN)/cmake --build $(BUILD)
	$(BIN)/cmake --install $(BUILD) --prefix "$(CURDIR)/src"
	if [ -e src/feedline/_native*.so ]; then touch $@; else rm -r $(BUILD); fi
