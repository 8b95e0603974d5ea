# make run    build the gdn program and run its benchmark; needs a C++ compiler and CMake
# make test   install the test tools, build once, and run the C++ and Python tests
# make lint   clang-format, clang-tidy, ruff and mypy
# make test-aarch64   cross-compile for 64-bit Arm, and run the conformance suite under qemu-user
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
ARM = $(abspath $(BUILD))-aarch64
CONFIGURE_ARM = cmake --toolchain "$(CURDIR)/cmake/aarch64-linux-gnu.cmake" -DCMAKE_BUILD_TYPE=Release

.PHONY: run test test-aarch64 lint configure-all googletest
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

test-aarch64: $(ARM)/googletest/.installed
	$(CONFIGURE_ARM) -S . -B "$(ARM)" -DGDN_CUDA=OFF -DGDN_BUILD_TESTS=ON \
		-DCMAKE_PREFIX_PATH="$(ARM)/googletest" $(CMAKE_ARGS)
	cmake --build "$(ARM)" --parallel $(JOBS) --target gdn_tests
	ctest --test-dir "$(ARM)" --verbose --no-tests=error --timeout 7200 -R '^conformance$$'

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

$(ARM)/googletest/.installed:
	@command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 && test -d /usr/src/googletest \
		|| { $(APT_INSTALL) g++-aarch64-linux-gnu googletest qemu-user; }
	$(CONFIGURE_ARM) -S /usr/src/googletest -B "$(@D)/build" -DCMAKE_INSTALL_PREFIX="$(@D)"
	cmake --build "$(@D)/build" --parallel $(JOBS) --target install
	touch "$@"
