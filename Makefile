# make run    build the gdn program and run its benchmark; needs a C++ compiler and CMake
# make test   install the test tools, build once, and run the C++ and Python tests
# make lint   clang-format, clang-tidy, ruff and mypy
# make wheel  build the manylinux wheel into dist/; needs micromamba
#
# make test-wheel         try that wheel in clean environments, on the oldest and newest PyTorch
# make test-newest-torch  after make test: try the newest PyTorch on what uses its private names
# make test-engines       after make test: the vLLM and SGLang plugins, in those engines on the CPU
# make test-sanitizers    the C++ tests on the CPU, under ASan and UBSan
# make test-oldest-cuda   compile a Hopper kernel with CUDA 12.4; needs micromamba
# make test-aarch64       cross-compile for 64-bit Arm, and run the conformance suite under qemu-user
#
# CUDA is built if nvcc is found. CMAKE_ARGS reaches CMake: make test CMAKE_ARGS=-DGDN_CUDA=OFF

BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
JOBS ?= $(shell nproc)
# Downloaded toolchains and environments, which every checkout shares.
TOOLCHAINS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gated-delta

export CMAKE_BUILD_PARALLEL_LEVEL = $(JOBS)

SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL = $(SUDO) apt-get update -q && $(SUDO) apt-get install -qy --no-install-recommends
CONDA_CREATE = micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
# run and test must compile with the same flags, or each would compile the other's files again.
CONFIGURE = cmake -S . -B "$(BUILD)" -DCMAKE_BUILD_TYPE=Release -DGDN_BUILD_TOOLS=ON \
	-DGDN_WERROR=OFF -DGDN_CUDA_PTX=ON $(CMAKE_ARGS)
VENV_PYTHON = $(abspath $(VENV))/bin/python
C_FAMILY = $(shell find include src python tools tests examples -regex '.*\.\(c\|h\|cpp\|hpp\|cu\|cuh\)')
ARM = $(abspath $(BUILD))-aarch64
CONFIGURE_ARM = cmake --toolchain "$(CURDIR)/cmake/aarch64-linux-gnu.cmake" -DCMAKE_BUILD_TYPE=Release
# Two pytest workers share the cores, so idle OpenMP threads must sleep and not spin.
PYTEST_ENVIRONMENT = PYTHONPATH="$(abspath $(BUILD))/python" OMP_WAIT_POLICY=passive
PYTEST = -m pytest --numprocesses 2 --dist worksteal
UV = "$(VENV_PYTHON)" -m uv

ENGINES = $(TOOLCHAINS)/engines
OLDEST_CUDA = $(TOOLCHAINS)/cuda-12.4
# The sysroot has glibc 2.28, as PyTorch's wheels do. CUDA 12.9 compiles for sm_100 and sm_120, and
# its code runs on older drivers than CUDA 13's.
WHEEL_TOOLS = $(TOOLCHAINS)/wheel-cuda-12.9-gcc-14
WHEEL_CXX = $(WHEEL_TOOLS)/bin/x86_64-conda-linux-gnu-g++
WHEEL_BUILD = $(abspath $(BUILD))-wheel
WHEEL_CMAKE_ARGS = -DGDN_CUDA=ON -DGDN_CUDA_PTX=ON -DCMAKE_CUDA_ARCHITECTURES=80;90;100;120
# libstdc++ is linked in and hidden, because an old system's is too old for C++20.
WHEEL_LDFLAGS = -static-libstdc++ -Wl,--exclude-libs,ALL -Wl,--strip-all

.PHONY: run test lint wheel test-wheel test-newest-torch test-sanitizers test-oldest-cuda \
	test-engines test-aarch64 configure-all googletest torch-2.11 torch-newest
# The targets share one build folder.
.NOTPARALLEL:

run:
	$(CONFIGURE) -DGDN_BUILD_TESTS=OFF -DGDN_BUILD_PYTHON=OFF
	cmake --build "$(BUILD)" --target gdn
	"$(BUILD)/gdn" bench

test: configure-all
	cmake --build "$(BUILD)"
	OMP_WAIT_POLICY=passive ctest --parallel $(JOBS) --test-dir "$(BUILD)" --output-on-failure \
		--no-tests=error
	$(PYTEST_ENVIRONMENT) "$(VENV_PYTHON)" $(PYTEST)

lint: configure-all
	clang-format --dry-run --Werror $(C_FAMILY)
	"$(VENV_PYTHON)" -m ruff format --check
	"$(VENV_PYTHON)" -m ruff check
	"$(VENV_PYTHON)" -m mypy
	run-clang-tidy -quiet -j $(JOBS) -p "$(BUILD)" '\.cpp$$'

# The wheel takes libgomp from PyTorch, since a second OpenMP runtime would start a second pool of
# threads, and libtvm_ffi from apache-tvm-ffi. auditwheel fails if it needs anything else that
# manylinux_2_28 lacks.
wheel: $(WHEEL_TOOLS)/.installed
	rm -rf "$(WHEEL_BUILD)/unaudited" dist/gated_delta-*.whl
	CXX="$(WHEEL_CXX)" CUDAHOSTCXX="$(WHEEL_CXX)" CUDACXX="$(WHEEL_TOOLS)/bin/nvcc" \
		LDFLAGS="$(WHEEL_LDFLAGS)" CMAKE_ARGS='$(WHEEL_CMAKE_ARGS) $(CMAKE_ARGS)' \
		"$(WHEEL_TOOLS)/bin/uv" build --wheel --python "$(PYTHON)" \
		--config-setting build-dir="$(WHEEL_BUILD)/cmake" --out-dir "$(WHEEL_BUILD)/unaudited"
	"$(WHEEL_TOOLS)/bin/uv" tool run --python "$(PYTHON)" --with patchelf auditwheel repair \
		--plat manylinux_2_28_x86_64 --only-plat --exclude libgomp.so.1 --exclude libtvm_ffi.so \
		--wheel-dir dist "$(WHEEL_BUILD)"/unaudited/*.whl
	ls -l dist/gated_delta-*.whl

test-wheel: torch-2.11 torch-newest $(WHEEL_TOOLS)/.installed
	for python in "$(TOOLCHAINS)/torch-2.11/bin/python" "$(TOOLCHAINS)/torch-newest/bin/python"; do \
		$(UV) pip install --python "$$python" --reinstall-package gated-delta dist/gated_delta-*.whl \
		&& CUOBJDUMP="$(WHEEL_TOOLS)/bin/cuobjdump" "$$python" -m pytest tests/install/check_wheel.py \
		&& $(UV) pip uninstall --python "$$python" gated-delta || exit; \
	done

test-newest-torch: torch-newest
	$(PYTEST_ENVIRONMENT) "$(TOOLCHAINS)/torch-newest/bin/python" $(PYTEST) \
		tests/python/test_*_modes.py

# Each engine's tree of pins must resolve beside ours. Bytecode is kept: compiling the engines
# outlasts their tests.
test-engines: $(VENV)/.installed
	for engine in vllm sglang; do \
		grep -o "$$engine==[0-9.]*" pyproject.toml | $(UV) pip compile --quiet --python "$(PYTHON)" \
			--excludes tests/engines/unresolved.txt - pyproject.toml >/dev/null || exit; \
	done
	$(UV) venv --quiet --allow-existing --python "$(PYTHON)" "$(ENGINES)"
	$(UV) pip install --quiet --python "$(ENGINES)" --group engine-imports
	$(UV) pip install --quiet --python "$(ENGINES)" --group engines --no-deps
	for name in entry_points sglang vllm; do \
		$(PYTEST_ENVIRONMENT) PYTHONDONTWRITEBYTECODE= "$(ENGINES)/bin/python" -m pytest \
			--disable-warnings tests/engines/test_$$name*.py || exit; \
	done

# Environments that hold only the package's dependencies, at their oldest or newest, and test tools.
torch-2.11: DEPENDENCIES = 'torch==2.11.*' apache-tvm-ffi==0.1.11
torch-newest: DEPENDENCIES = --upgrade torch 'apache-tvm-ffi<0.2'
torch-2.11 torch-newest: $(VENV)/.installed
	$(UV) venv --quiet --allow-existing --python "$(PYTHON)" "$(TOOLCHAINS)/$@"
	$(UV) pip install --quiet --python "$(TOOLCHAINS)/$@" $(DEPENDENCIES) numpy pytest pytest-xdist

# The slowest tests are left out: the suites of long sequences, which are written for the GPU's cuts,
# and the one that only repeats a call.
test-sanitizers: googletest
	cmake -S . -B "$(BUILD)-sanitizers" -DGDN_SANITIZE=ON -DGDN_CUDA=OFF -DGDN_BUILD_TESTS=ON
	cmake --build "$(BUILD)-sanitizers"
	GTEST_FILTER='-LongBackward.*:LongSequences.*:*.LargeCountOfRepeats*' OMP_WAIT_POLICY=passive \
		ctest --parallel $(JOBS) --test-dir "$(BUILD)-sanitizers" --output-on-failure \
		--no-tests=error -E gdn_bench

test-oldest-cuda: $(OLDEST_CUDA)/.installed
	mkdir -p "$(BUILD)"
	"$(OLDEST_CUDA)/bin/nvcc" -ccbin "$(CXX)" -std=c++20 -O3 -arch=compute_90a -code=sm_90a \
		--Werror=all-warnings -Iinclude -Isrc \
		-c src/cuda/chunk/sm90/scan/instances/forward_bfloat16.cu \
		-o "$(BUILD)/oldest_cuda.o"

test-aarch64: $(ARM)/googletest/.installed
	$(CONFIGURE_ARM) -S . -B "$(ARM)" -DGDN_CUDA=OFF -DGDN_BUILD_TESTS=ON \
		-DCMAKE_PREFIX_PATH="$(ARM)/googletest" $(CMAKE_ARGS)
	cmake --build "$(ARM)" --target gdn_tests
	ctest --test-dir "$(ARM)" --verbose --no-tests=error --timeout 7200 -R '^conformance$$'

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

$(OLDEST_CUDA)/.installed:
	$(CONDA_CREATE) "$(@D)" cuda-version=12.4 cuda-nvcc-impl
	touch "$@"

# conda-forge's GCC writes its own folder into the search path of all that it links; sed stops that.
$(WHEEL_TOOLS)/.installed:
	$(CONDA_CREATE) "$(@D)" cuda-version=12.9 cuda-nvcc-impl cuda-cuobjdump gxx_impl_linux-64=14 \
		sysroot_linux-64=2.28 uv
	sed -i 's/%{!static:-rpath [^}]*}//' "$(@D)"/lib/gcc/*/*/specs
	touch "$@"

$(ARM)/googletest/.installed:
	@command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 && test -d /usr/src/googletest \
		|| { $(APT_INSTALL) g++-aarch64-linux-gnu googletest qemu-user; }
	$(CONFIGURE_ARM) -S /usr/src/googletest -B "$(@D)/build" -DCMAKE_INSTALL_PREFIX="$(@D)"
	cmake --build "$(@D)/build" --target install
	touch "$@"
