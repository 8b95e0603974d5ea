# make run    build the gdn program and run its benchmark; needs a C++ compiler and CMake
# make test   install the test tools, build once, and run the C++ and Python tests
# make lint   clang-format, clang-tidy, ruff and mypy
#
# CUDA is built if nvcc is found. CMAKE_ARGS reaches CMake: make test CMAKE_ARGS=-DGDN_CUDA=OFF

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)

SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL = $(SUDO) apt-get update -q && $(SUDO) apt-get install -qy --no-install-recommends
CONFIGURE = cmake -S . -B "$(BUILD)" -DCMAKE_BUILD_TYPE=Release -DGDN_BUILD_TOOLS=ON $(CMAKE_ARGS)
VENV_PYTHON = $(abspath $(VENV))/bin/python
C_FAMILY = $(shell find include src python tools tests examples -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')

.PHONY: run test lint configure-all googletest
# The targets share one build folder.
.NOTPARALLEL:

run:
	$(CONFIGURE) -DGDN_BUILD_TESTS=OFF -DGDN_BUILD_PYTHON=OFF
	cmake --build "$(BUILD)" --parallel $(JOBS) --target gdn
	"$(BUILD)/gdn" bench

test: configure-all
	cmake --build "$(BUILD)" --parallel $(JOBS)
	ctest --test-dir "$(BUILD)" --output-on-failure --no-tests=error
	PYTHONPATH="$(abspath $(BUILD))/python" "$(VENV_PYTHON)" -m pytest

lint: configure-all
	clang-format --dry-run --Werror $(C_FAMILY)
	"$(VENV_PYTHON)" -m ruff format --check
	"$(VENV_PYTHON)" -m ruff check
	"$(VENV_PYTHON)" -m mypy
	run-clang-tidy -quiet -j $(JOBS) -p "$(BUILD)" '\.cpp$$'

configure-all: $(VENV)/.installed googletest
	$(CONFIGURE) -DGDN_BUILD_TESTS=ON -DGDN_BUILD_PYTHON=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
		-DPython_EXECUTABLE="$(VENV_PYTHON)"

googletest:
	@echo '#include <gmock/gmock.h>' | $(CXX) -E -x c++ - >/dev/null 2>&1 \
		|| { $(APT_INSTALL) libgtest-dev libgmock-dev; }

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(APT_INSTALL) python3-venv python3-dev; }
	$(PYTHON) -m venv "$(VENV)"
	"$(VENV_PYTHON)" -m pip install --quiet 'pip>=25.1'
	"$(VENV_PYTHON)" -m pip install --quiet --group dev
	touch "$@"
