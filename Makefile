# PROFILE=dev builds the image faster, for the demo and for work on the tests. TESTS filters the cluster tests by name.
PROFILE ?= release
TESTS ?=

TARGET := $(shell rustc --print host-tuple)
ARCH := $(if $(findstring aarch64,$(TARGET)),arm64,amd64)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
OUTPUT := $(or $(CARGO_TARGET_DIR),target)/$(TARGET)
CHART := config/helm/stowage
CLUSTER := tests/cluster/cluster
SCRIPTS := .ci/run config/image/pack config/krew/manifest config/samples/deploy.sh tests/bench/run tests/bench/write-page tests/fixtures/eraser/scanner.sh $(filter-out %.md,$(wildcard tests/cluster/*))

# Naming the target keeps static linking away from build scripts and macros.
export CARGO_BUILD_TARGET := $(TARGET)
export CARGO_TARGET_$(shell echo $(TARGET) | tr a-z- A-Z_)_RUSTFLAGS := -C target-feature=+crt-static

.NOTPARALLEL:
.PHONY: image dist crds tools host lint unit simulation e2e test test-kueue test-slow test-guides test-faults test-matrix test-upgrade \
	bench bench-page demo

image:
	cargo build --locked --profile $(PROFILE) $(if $(filter dev,$(PROFILE)),--bins --test e2e)
	config/image/pack $(OUTPUT)/$(subst dev,debug,$(PROFILE))/stowage $(ARCH) localhost/stowage:$(VERSION) dist/stowage-image.tar
	install $(OUTPUT)/$(subst dev,debug,$(PROFILE))/stowage dist/stowage

dist: image
	$(CLUSTER) tool helm package $(CHART) --destination dist

crds:
	UPDATE=1 cargo test --locked --test generated

tools:
	$(CLUSTER) tools

# A host that is too small, or lacks a tool, is refused before the build and not after it.
host:
	$(CLUSTER) check
	$(CLUSTER) tools

lint: tools
	cargo fmt --check
	$(CLUSTER) lint_tools
	$(CLUSTER) tool cargo deny --locked --log-level error check bans licenses sources
	$(CLUSTER) tool actionlint
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test '*' -- -D warnings
	cargo check --locked
	$(CLUSTER) tool shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)
	$(CLUSTER) tool promtool test rules tests/monitoring/alerts.yaml
	$(CLUSTER) tool helm lint --strict $(CHART) --set image.repository=example.com/stowage
	$(CLUSTER) tool helm lint --strict config/samples/helm-hook --set prePull.image=example.com/stowage

unit:
	cargo test --locked

simulation:
	cargo test --locked --config profile.dev.package.stowage.opt-level=1 --test simulation -- --nocapture

e2e: host image
	tests/cluster/run-tests $(TESTS)

# The cluster tests mostly wait, so the other tests use the idle time.
test: host image
	nice -n 19 $(MAKE) --keep-going unit simulation >dist/unit.log 2>&1 & \
	trap 'kill $$!; exit 130' INT TERM HUP; \
	status=0; tests/cluster/run-tests $(TESTS) || status=1; wait $$! || status=1; cat dist/unit.log; exit $$status

# KUEUE_BINARY and KUEUE_COMPONENTS, or a named context that has Kueue: see docs/testing.md.
test-kueue: image
	REAL_KUEUE=1 SLOW_TESTS=1 tests/cluster/run-tests $(or $(TESTS),kueue::)

# The cluster tests, with those that take too long for `make test`. Faults and guides have targets of their own.
test-slow: image
	SLOW_TESTS=1 tests/cluster/run-tests $(or $(TESTS),cli::alone eraser::alone job:: holders:: kueue:: limits:: policy:: share:: teams::)

test-guides: image
	SLOW_TESTS=1 $(if $(KUEUE_BINARY),REAL_KUEUE=1) tests/cluster/run-tests $(or $(TESTS),docs::)

test-faults: image
	SLOW_TESTS=1 tests/cluster/run-tests $(or $(TESTS),faults::)

# CELLS picks some of the cells, and CONTAINERD_FOLDER adds one: see docs/testing.md.
test-matrix: image
	CELLS='$(CELLS)' tests/cluster/run-matrix $(TESTS)

# PREVIOUS_IMAGE saves building the previous release, and UPDATE=1 rewrites the fixtures: see docs/testing.md.
test-upgrade: image
	PROFILE=$(PROFILE) tests/cluster/run-upgrade

# PARTS, ROUNDS and FRESH, and KUEUE_BINARY and KUEUE_COMPONENTS: see docs/benchmarks.md.
bench: host image
	tests/bench/run $(PARTS)

bench-page:
	tests/bench/write-page

demo: PROFILE = dev
demo: host image
	tests/cluster/demo
