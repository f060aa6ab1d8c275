# Every target first installs what is missing: see scripts/setup. docs/testing.md lists the targets.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)

# Every debug build and test names the whole workspace, so that all agree on the dependencies'
# features and share their artifacts.
BUILD_DEBUG := $(CARGO) build --locked --workspace --lib --bins --test '*' --examples
CLI_TESTS := $(CARGO) test --locked --workspace --test cli
UNIT_TESTS = $(CARGO) test --locked --workspace --lib $(UNOPTIMISED)
CONFORMANCE := test --locked --workspace --test conformance
# For tests that move few rows, and so take longer to optimise than to run.
UNOPTIMISED := $(foreach p,ferro-ep ferro-ep-python,--config profile.dev.package.$(p).opt-level=0)
WITHOUT_KERNELS := FERRO_EP_CUDA_ARCHS=none
PREFIX ?= /usr/local
PYTHON := .tools/python/bin/python
LIBRARY := libferro_ep_native.so
EXTENSION := python/ferro_ep/_native.abi3.so
CXX_FILES = $(shell find csrc simulator tests python examples c/src c/tests -regextype egrep \
	-regex '.*\.(cuh?|[ch](pp)?)')
CAN_MAKE_HOSTS = $(shell unshare --net --mount true 2>/dev/null && echo yes)
REPORT_SKIPS = $(if $(CAN_MAKE_HOSTS),,@echo "SKIPPED: test-hosts, which needs the privilege to make namespaces")
CAN_RUN_GUEST := $(shell grep -sqx ID=debian /etc/os-release && [ "$$(uname -m)" = x86_64 ] && echo yes)
REPORT_NO_GUEST = $(if $(CAN_RUN_GUEST),,@echo "SKIPPED: test-rdma, whose guest is made from Debian's packages for x86-64")

# Without a GPU no kernel runs, so one architecture will do. `ci` compiles all of them.
ifeq ($(MAKECMDGOALS) $(shell command -v nvidia-smi),test )
export FERRO_EP_CUDA_ARCHS ?= 90
endif

SUBMAKE := $(MAKE) --no-print-directory
# Not make -j, whose job slots would also limit cargo.
side-by-side = $(SUBMAKE) $(1) & $(SUBMAKE) $(2); status=$$?; wait $$! && exit $$status
# Has cargo start each test program through another program.
runner = --config 'target."cfg(all())".runner = "$(1)"'

.PHONY: build run install header wheel bench setup debug extension gpu-suite python-suite
.PHONY: test test-simulator sweep-simulator test-rust test-unit test-hosts test-mpich test-python
.PHONY: test-c test-training test-rdma test-libfabric-2 test-frameworks test-in-real-time can-make-hosts
.PHONY: test-driver-failures
.PHONY: lint lint-rust lint-python lint-cuda
.PHONY: ci check-api check-docs check-kernels check-no-mpi check-scripts check-packages

# Leaves target/release/ferro-ep.
build: setup
	$(CARGO) build --locked --release

# Replays a real model's routing on 8 ranks: on the GPU if there is one, else on the host.
run: build
	scripts/run

# The C library, with its header, pkg-config file and CMake package.
install: setup
	$(CARGO) build --locked --release --package ferro-ep-c
	scripts/install-c $(TARGET)/release '$(DESTDIR)$(PREFIX)'

header: setup
	FERRO_EP_WRITE_HEADER=1 $(CARGO) test --locked --workspace --test header

# pip brings all that this build needs.
wheel:
	python3 -m pip wheel --no-deps --wheel-dir dist/wheels .

bench: setup
	$(CARGO) bench --locked --bench round_trip

setup:
	@scripts/setup

debug: setup
	@scripts/setup network
	$(BUILD_DEBUG)

extension: debug
	install --compare $(TARGET)/debug/$(LIBRARY) $(EXTENSION)

# ---- Tests ----

# Needs no GPU. The tests that need one show as ignored or skipped.
test: setup
	$(call side-by-side,lint-python lint-cuda,lint-rust debug)
	scripts/setup simulator
	$(call side-by-side,NICE=nice test-simulator,test-in-real-time)
	$(REPORT_SKIPS)

# These often wait for a deadline. The simulator keeps its own time, so `test` gives it the CPU that
# they leave idle.
test-in-real-time: test-rust
	$(call side-by-side,test-python,$(if $(CAN_MAKE_HOSTS),test-hosts) test-unit test-c)

test-rust: debug
	$(CARGO) test --locked --workspace --bins --test '*' -- --skip simulator::
	$(CARGO) test --locked --workspace --doc
	mpirun --allow-run-as-root --oversubscribe -n 3 $(TARGET)/debug/examples/moe_layer

test-simulator: setup
	scripts/setup simulator
	$(NICE) $(CARGO) $(CONFORMANCE) simulator::

# All of the simulator's tests under more seeds, all host scenarios across domains, and then the
# removal of each fence and wait.
SEEDS ?= 1 2 3
sweep-simulator: setup
	scripts/setup simulator
	for seed in $(SEEDS); do \
		FERRO_EP_TEST_SEED=$$seed $(CARGO) $(CONFORMANCE) simulator:: -- --include-ignored || exit; \
	done
	$(CARGO) $(CONFORMANCE) across_domains::sweep -- --ignored
	$(CARGO) $(call runner,python3 simulator/removals.py) $(CONFORMANCE)

test-unit: setup
	scripts/setup network
	$(UNIT_TESTS) -- --skip ::every_call_

test-driver-failures: setup
	$(UNIT_TESTS) ::every_call_

# The system's libfabric may be as old as 1.17, whose TCP provider differs from today's.
test-libfabric-2: setup
	scripts/setup network
	scripts/setup libfabric-2
	$(UNIT_TESTS) $(call runner,env LD_LIBRARY_PATH=$(abspath .tools/libfabric-2/lib)) network::engine

# Both engines on soft-RoCE, in an emulated guest.
test-rdma: IN_GUEST = $(call runner,$(abspath scripts/with-soft-roce)) -- --ignored --test-threads 1
test-rdma: $(if $(CAN_RUN_GUEST),debug)
ifeq ($(CAN_RUN_GUEST),)
	$(REPORT_NO_GUEST)
else
	scripts/setup guest
	$(UNIT_TESTS) $(IN_GUEST) rdma::
	$(CLI_TESTS) $(IN_GUEST) rdma::
endif

test-hosts: can-make-hosts debug
	scripts/setup hosts
	$(CLI_TESTS) -- --ignored --test-threads 1 domains::hosts

can-make-hosts:
	$(if $(CAN_MAKE_HOSTS),,$(error test-hosts cannot make network namespaces; run it as root))

# A CLI that was built for Open MPI does not run on MPICH. This second build starts from a copy of
# the first. It has no kernels, and so also tests what a machine without nvcc installs.
test-mpich: MPICH := $(abspath $(TARGET))/mpich
test-mpich: debug
	scripts/setup mpich
	[ -d $(MPICH) ] || { mkdir $(MPICH) && \
		tar -C $(TARGET) -c --exclude incremental --exclude '*mpi-sys-*' debug | tar -C $(MPICH) -x; }
	MPICC=mpicc.mpich $(WITHOUT_KERNELS) FERRO_EP_MPICH_PROGRAM=$(MPICH)/debug/ferro-ep \
		$(CLI_TESTS) --target-dir $(MPICH) $(UNOPTIMISED) -- --include-ignored under_mpich without_kernels

test-c: debug
	scripts/setup cmake
	scripts/test-c $(TARGET)/debug

test-python: extension
	scripts/setup python
	PYTHONPATH=$(abspath python) $(PYTHON) -m pytest -m 'not slow'

# The examples, and the layer under the compiler and in Hugging Face's models.
test-training: extension
	scripts/setup python
	PYTHONPATH=$(abspath python) $(PYTHON) -m pytest -m slow

# The frameworks' own dispatchers on the drop-in.
test-frameworks: extension
	scripts/setup frameworks
	PYTHONPATH=$(abspath python):$(abspath python/tests):$(abspath .tools/frameworks) \
		$(PYTHON) -m pytest python/frameworks

# Packs dist/gpu-suite, whose `run` script needs neither Rust nor this checkout.
gpu-suite: build python-suite
	$(SUBMAKE) install PREFIX=dist/gpu-suite/c
	CARGO=$(CARGO) scripts/pack-gpu-suite dist/gpu-suite

# The package, its tests and its programs, laid out as they are here.
python-suite: SUITE := dist/gpu-suite/pytorch
python-suite: setup
	$(CARGO) build --locked --release --package ferro-ep-python
	rm -rf $(SUITE) && mkdir -p $(SUITE)
	cp --parents pyproject.toml $$(find python examples benches -name '*.py') $(SUITE)
	strip -o $(SUITE)/$(EXTENSION) $(TARGET)/release/$(LIBRARY)

# ---- Linters, none of which needs nvcc ----

lint:
	$(WITHOUT_KERNELS) scripts/setup
	$(call side-by-side,lint-python lint-cuda,lint-rust)

lint-python:
	scripts/setup python
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy

lint-cuda:
	scripts/setup python
	@.tools/python/bin/clang-format --dry-run -Werror $(CXX_FILES)

lint-rust:
	$(WITHOUT_KERNELS) scripts/setup
	scripts/setup lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

# ---- What a change must pass beyond the tests ----

ci: test
	$(call side-by-side,test-mpich check-api check-no-mpi check-docs,\
		check-scripts check-kernels test-driver-failures test-training test-libfabric-2 test-rdma)
	$(REPORT_SKIPS)

check-api: extension
	scripts/check-api

check-docs: setup
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --no-deps

check-kernels: debug
	scripts/check-kernels "$$($(BUILD_DEBUG) --quiet --message-format json-render-diagnostics | \
		sed -n '/FERRO_EP_NVCC_VERSION/s/.*"out_dir":"\([^"]*\)".*/\1/p')/kernels"

check-no-mpi: NO_MPI := --locked --no-default-features --features cuda-13000
check-no-mpi:
	$(WITHOUT_KERNELS) scripts/setup
	scripts/setup lint
	$(CARGO) clippy $(NO_MPI) -- -D warnings
	! $(CARGO) tree $(NO_MPI) --edges no-dev | grep mpi-sys
	! $(CARGO) tree --locked --package ferro-ep-c --edges no-dev | grep mpi-sys

check-scripts:
	scripts/setup workflow
	.tools/workflow/bin/shellcheck .ci/run scripts/*
	.tools/workflow/bin/actionlint -shellcheck .tools/workflow/bin/shellcheck

# Installs and runs each package outside the checkout. It is due before a release.
check-packages:
	scripts/check-packages
