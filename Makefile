# Every target first installs what is missing: see scripts/setup.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
# Lint, test and release builds then compile the kernels once.
export FERRO_EP_KERNEL_CACHE ?= $(abspath $(TARGET))/kernels

CLI_TESTS := $(CARGO) test --locked --workspace --test cli -- --ignored --test-threads 1
# For tests that move few rows, and so take longer to optimise than to run.
UNOPTIMISED := --config profile.dev.package.ferro-ep.opt-level=0
PYTHON := .tools/python/bin/python
LIBRARY := libferro_ep_native.so
EXTENSION := python/ferro_ep/_native.abi3.so

SUBMAKE := $(MAKE) --no-print-directory
# Not make -j, whose job slots would also limit cargo.
side-by-side = $(SUBMAKE) $(1) & $(SUBMAKE) $(2); status=$$?; wait $$! && exit $$status

.PHONY: build run test test-rust test-unit test-hosts test-mpich test-python debug
.PHONY: lint lint-rust lint-python bench gpu-suite python-suite check-packages setup

# Leaves target/release/ferro-ep.
build: setup
	$(CARGO) build --locked --release

# Replays a real model's routing on 8 ranks: on the GPU if there is one, else on the host.
run: build
	scripts/run

# All that needs no GPU. The tests that need one show as ignored or skipped.
test: setup
	$(call side-by-side,lint-python,lint-rust debug)
	$(SUBMAKE) test-rust
	$(call side-by-side,test-python,test-hosts test-unit test-mpich)

test-rust: debug
	$(CARGO) test --locked --workspace --bins --test '*'
	$(CARGO) test --locked --workspace --doc
	mpirun --allow-run-as-root --oversubscribe -n 3 $(TARGET)/debug/examples/moe_layer

test-unit: setup
	$(CARGO) test --locked --workspace --lib $(UNOPTIMISED)

test-hosts: debug
	@if unshare --net --mount true 2>/dev/null; then \
		scripts/setup hosts && $(CLI_TESTS) domains::hosts; \
	else echo "skipped test-hosts: it needs the privilege to make namespaces"; fi

# A program for Open MPI does not run on MPICH. The second build starts from a copy of the first,
# whose crates have the features that --examples turns on.
test-mpich: MPICH := $(abspath $(TARGET))/mpich
test-mpich: debug
	scripts/setup mpich
	[ -d $(MPICH) ] || { mkdir $(MPICH) && \
		tar -C $(TARGET) -c --exclude incremental --exclude '*mpi-sys-*' debug | tar -C $(MPICH) -x; }
	MPICC=mpicc.mpich $(CARGO) build --locked --workspace --bins --examples \
		--target-dir $(MPICH) $(UNOPTIMISED)
	FERRO_EP_MPICH_PROGRAM=$(MPICH)/debug/ferro-ep $(CLI_TESTS) under_mpich

test-python: debug
	scripts/setup python
	install $(TARGET)/debug/$(LIBRARY) $(EXTENSION)
	PYTHONPATH=$(abspath python) $(PYTHON) -m pytest

# One build for both, so that they agree on features and share every crate.
debug: setup
	$(CARGO) build --locked --workspace --lib --bins --test '*' --examples

lint: setup
	$(call side-by-side,lint-python,lint-rust)

lint-python: setup
	scripts/setup python
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy

lint-rust: setup
	scripts/setup lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

bench: setup
	$(CARGO) bench --locked --bench round_trip

# Packs dist/gpu-suite, whose `run` script needs neither Rust nor this checkout.
gpu-suite: build python-suite
	CARGO=$(CARGO) scripts/pack-gpu-suite dist/gpu-suite

# The package, its tests and its programs, laid out as they are here.
python-suite: SUITE := dist/gpu-suite/pytorch
python-suite: setup
	$(CARGO) build --locked --release --package ferro-ep-python
	rm -rf $(SUITE) && mkdir -p $(SUITE)
	cp --parents pyproject.toml $$(find python examples benches -name '*.py') $(SUITE)
	strip -o $(SUITE)/$(EXTENSION) $(TARGET)/release/$(LIBRARY)

# Installs and runs each package outside the checkout.
check-packages:
	scripts/check-packages

setup:
	@scripts/setup
