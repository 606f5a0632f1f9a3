# `make help` lists the targets. Each installs what it needs beyond Rust and a C compiler.

PREFIX ?= /usr/local
CARGO ?= cargo
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
# Where the comparison installs the library, as a user would.
STAGE := $(TARGET_DIR)/stage
# Tests make jobs fail, and their flight records are not the user's.
export XDG_STATE_HOME := $(TARGET_DIR)/tmp/state

.PHONY: help demo install uninstall events header snapshots advisories test test-long test-programs lint test-rust test-loom test-miri test-gpu test-install test-surface test-packages test-fresh-root test-tracing test-example test-aarch64 test-mpi test-launchers test-python test-docs test-hosts test-rails test-sockets test-ofi test-verbs test-valgrind compare compare-nccl compare-services compare-sockets

help:
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 18

demo: ## run an allreduce on four processes
	$(CARGO) build --locked -p weftlink-cli -p weftlink --bin weftlink --example allreduce
	"$(TARGET_DIR)/debug/weftlink" run -n 4 -- "$(TARGET_DIR)/debug/examples/allreduce"

install: ## install the command, the C libraries with their header, the NCCL plugin and the preload library under PREFIX
	CARGO="$(CARGO)" scripts/install "$(PREFIX)" "$(TARGET_DIR)" "$(VERSION)"

uninstall: ## remove all that from PREFIX
	scripts/uninstall "$(PREFIX)"

events: ## generate docs/events.md again
	UPDATE_EVENTS=1 $(CARGO) test --locked -p weftlink-tracing --test catalogue

header: ## generate ffi/c/include/weftlink.h again
	UPDATE_HEADER=1 $(CARGO) test --locked -p weftlink-c --test header

snapshots: export UPDATE_SNAPSHOTS = 1
snapshots: test-surface ## write the snapshots of the public surface again, and keep samples of new formats
	$(CARGO) test --locked --workspace --all-features --lib formats:: -- --test-threads=1

advisories: ## look the dependencies up in RustSec's database, which it fetches
	scripts/deny advisories

# Downloads, links and waits leave a core idle, so stages overlap. The emulated guest has to be alone.
test: ## the lints, and a sample of every kind of test
	scripts/side-by-side 'test-programs lint test-surface test-example test-packages' 'test-install test-loom test-aarch64'
	scripts/side-by-side 'test-rust test-valgrind test-hosts test-sockets' \
		'test-launchers test-python test-tracing test-docs test-mpi test-rails test-ofi'
	scripts/side-by-side 'test-verbs'

test-long: export WEFTLINK_TEST_LONG = 1
test-long: export LOOM_MAX_PREEMPTIONS = 4
test-long: test test-miri ## the same, with the full counts, Miri and AddressSanitizer

lint: ## rustfmt, clippy, rustdoc, ruff, mypy, shellcheck and cargo-deny
	CARGO="$(CARGO)" scripts/lint

test-programs:
	scripts/test-programs

test-rust: test-programs ## `cargo test`, with every feature
	$(CARGO) test --locked --workspace --all-features

test-loom: ## check the rings, the wake-ups and the lock under every interleaving
	RUSTFLAGS="--cfg loom" $(CARGO) test --locked --lib --target-dir "$(TARGET_DIR)/loom" \
		-p weftlink-transport-shm -p weftlink-engine loom_

test-miri: ## the safe API under Miri, and the backends under AddressSanitizer
	scripts/test-miri

test-gpu: ## device memory, PyTorch and real NCCL, on a host with an NVIDIA GPU
	$(MAKE) install PREFIX="$(STAGE)"
	rm -f "$(STAGE)/device-tests"
	scripts/test-programs "$(STAGE)" device-tests:tests/device/main.rs
	scripts/test-gpu "$(STAGE)" "$(STAGE)/device-tests"

test-install: ## install, and run C and C++ programs that were built with pkg-config or CMake
	scripts/test-install

test-surface: test-programs ## the Rust, Python and C APIs and the command's help, beside their snapshots
	scripts/test-surface "$(TARGET_DIR)/debug"

test-packages: ## the crates' archives; in the long run, every way to install, and each feature on the oldest Rust
	scripts/test-packages

test-fresh-root: ## `make demo` and `make test`, each in a new Debian with only Rust and a C compiler
	scripts/test-fresh-root

test-tracing: ## record real jobs with LTTng and NVTX, and report on them
	scripts/test-tracing

# With clippy as its compiler, one build serves for both.
test-example: export CARGO_TARGET_DIR = $(TARGET_DIR)
test-example: ## lint and test the example backend, which is outside the workspace
	cp Cargo.lock examples/unix-backend/
	cd examples/unix-backend && $(CARGO) fmt --check && \
		RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings $(CARGO) test --test backend

test-aarch64: ## the kernel, layout and ring tests on aarch64, under qemu-user
	scripts/test-aarch64

test-mpi: test-programs ## every collective beside Open MPI's, exactly, on integers
	scripts/test-mpi "$(TARGET_DIR)/debug"

test-launchers: test-programs ## jobs under real mpirun, mpiexec, torchrun and Slurm
	scripts/test-launchers "$(TARGET_DIR)/debug"

test-python: test-programs ## the Python package, under real PyTorch
	scripts/test-python "$(TARGET_DIR)/debug"

test-docs: test-programs ## the commands and programs in the README and docs/
	scripts/test-docs "$(TARGET_DIR)/debug"

test-hosts: test-programs ## jobs on several hosts in network namespaces, in containers, and of 256 ranks
	scripts/test-hosts "$(TARGET_DIR)/debug"

test-rails: test-programs ## two ranks on TCP in network namespaces, whose rails fail and return
	scripts/require /usr/share/doc/iproute2:iproute2
	scripts/rail-faults tcp "$(TARGET_DIR)/debug/examples/allreduce_loop"

test-sockets: test-programs ## unchanged Redis, nginx, curl, iperf3 and asyncio, under `weftlink sockets`
	scripts/test-sockets "$(TARGET_DIR)/debug"

test-ofi: ## the libfabric backend, on its software providers
	scripts/test-ofi providers suites rails loading

test-verbs: ## the verbs backend and libfabric's verbs provider, on Soft-RoCE in a virtual machine
	scripts/test-verbs
	scripts/test-ofi verbs

test-valgrind: test-programs ## the tests of the C API and of the NCCL plugin, under valgrind
	scripts/require valgrind:valgrind
	$(CARGO) test --locked --workspace --all-features --test nccl --test program -- --ignored

compare-services: ## time remote calls beside gRPC, and locks beside Redis
	$(MAKE) install PREFIX="$(STAGE)"
	scripts/require redis-server:redis-server /usr/include/hiredis/hiredis.h:libhiredis-dev
	benches/peers/services "$(STAGE)/bin/weftlink" "$(TARGET_DIR)/grpc"

compare-sockets: ## time Redis and iperf3 under `weftlink sockets` beside the kernel's TCP
	$(MAKE) install PREFIX="$(STAGE)"
	scripts/require redis-server:redis-server iperf3:iperf3
	benches/peers/sockets "$(STAGE)/bin/weftlink"

compare-nccl: ## time messages through the NCCL plugin beside the C library's
	$(MAKE) install PREFIX="$(STAGE)"
	benches/peers/nccl "$(STAGE)"

compare: ## time Weftlink beside Open MPI, UCX, UCC and MPICH, and rewrite docs/performance.md (35 minutes)
	$(MAKE) install PREFIX="$(STAGE)"
	benches/peers/report "$(STAGE)"
