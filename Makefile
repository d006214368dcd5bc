.DEFAULT_GOAL := help

PROFILE ?= dev
SANDBOX ?= .sandbox
TESTS ?= tests/e2e
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gpuslice
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))

# `$(TOOL) NAME` installs a pinned set into the cache once, and prints its prefix.
TOOL := python3 tests/sandbox/tools.py
RUNNER = $(or $(shell $(TOOL) runner),$(error the test runner could not be installed))/bin
PYTHON = PYTHONPATH='$(CURDIR)/tests' '$(RUNNER)/python'
PYTEST = $(PYTHON) -m pytest
RUN_SANDBOX = $(PYTHON) -m sandbox --directory '$(SANDBOX)' --profile '$(PROFILE)'

.PHONY: help demo tools build up invoke down test test-rust test-e2e test-upgrade precompile lint

help: ## List the targets
	@awk -F':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: tools build ## Walk through the main job with the stock client
	@$(RUN_SANDBOX) demo

tools: ## Install the pinned tools, outside the checkout
	@$(TOOL)

# --examples turns on the features that tests need, so that both share one build of the AWS SDK.
build: ## Build every binary [PROFILE=release]
	cargo build --locked --workspace --bins $(if $(filter dev,$(PROFILE)),--examples) --profile $(PROFILE)

up: tools build ## Start the sandbox [FLEET=file or none] [PROFILE=release] [SETTINGS='NAME=value ...']
	@$(RUN_SANDBOX) up --fleet '$(FLEET)' $(SETTINGS)

invoke: ## Run one function once: FN=availability-updater EVENT=events/asg-launch.json
	@$(RUN_SANDBOX) invoke '$(FN)' --event '$(EVENT)'

down: ## Stop the sandbox
	@$(RUN_SANDBOX) down

test: test-rust test-e2e test-upgrade ## Run every test
ifeq ($(shell id -u),0)
	$(MAKE) test-box test-image
else
	@echo "Skipped test-box and test-image: a real kubelet, containerd and buildah need root."
endif

test-rust: ## Run the Rust tests
	cargo test --locked --workspace

test-e2e: tools build ## Run the end-to-end tests [TESTS='tests/e2e -k multinode']
	SANDBOX_PROFILE='$(PROFILE)' $(PYTEST) $(TESTS)

test-upgrade: tools build ## Carry on from what the last release stored
	SANDBOX_PROFILE='$(PROFILE)' $(PYTEST) tests/upgrade

# It writes only to caches, so it can run beside the tests.
precompile: tools ## Compile the last release and the release builds, which later tests need
	$(PYTHON) -m upgrade.release
	@$(MANAGE) compile

lint: ## Check formatting, lints and types
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	'$(RUNNER)/ruff' format --check
	'$(RUNNER)/ruff' check
	'$(RUNNER)/mypy'
	{ git ls-files '*.sh'; git grep -lIE '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.py' ':!*.rs' ':!*.tftpl'; } | sort -u \
		| xargs '$(shell $(TOOL) shellcheck)/bin/shellcheck' -x -P SCRIPTDIR

-include infra/infra.mk tests/box/box.mk tests/bench/bench.mk
