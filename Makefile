# Every target first installs what is missing: see scripts/setup.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
# Lint, test and release builds then compile the kernels once.
export FERRO_EP_KERNEL_CACHE ?= $(abspath $(TARGET))/kernels

.PHONY: build run test lint bench gpu-suite setup

# Leaves target/release/ferro-ep.
build: setup
	$(CARGO) build --locked --release

# Replays a real model's routing on 8 ranks: on the GPU if there is one, else on the host.
run: build
	scripts/run

# All that needs no GPU. The tests that need one show as ignored.
test: lint
	$(CARGO) test --locked
	mpirun --allow-run-as-root --oversubscribe -n 3 $(TARGET)/debug/examples/moe_layer

lint: setup
	scripts/setup lint
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets -- -D warnings
	$(CARGO) clippy --locked --no-default-features --features cuda-13000 -- -D warnings

bench: setup
	$(CARGO) bench --locked --bench round_trip

# Packs dist/gpu-suite, whose `run` script needs neither Rust nor this checkout.
gpu-suite: build
	CARGO=$(CARGO) scripts/pack-gpu-suite dist/gpu-suite

setup:
	@scripts/setup
