.PHONY: test-box test-image up-box bench-gateway box-parts

BOX_TESTS ?= tests/box

# Runs the command that follows in a new network namespace, which has only loopback.
IN_OWN_NETWORK = ip=$$($(PYTHON) -m box.debian) && \
	unshare --net sh -c '"$$0" link set lo up && exec env "$$@"' "$$ip"

test-box: box-parts ## Log in to real boxes, on real nodes and through the gateway (needs root)
	$(IN_OWN_NETWORK) SANDBOX_PROFILE='$(PROFILE)' $(PYTEST) $(BOX_TESTS)

test-image: tools ## Build the default image with buildah, on a Debian base (needs root)
	$(PYTEST) tests/image

up-box: box-parts ## Start the sandbox with real nodes, and leave it up (needs root)
	@$(IN_OWN_NETWORK) $(PYTHON) -m box --directory '$(SANDBOX)' --profile '$(PROFILE)' up

bench-gateway: box-parts ## Measure the gateway beside a direct connection (needs root)
	@$(IN_OWN_NETWORK) $(PYTHON) -m box --profile '$(PROFILE)' bench

box-parts:
	@[ "$$(id -u)" = 0 ] || { echo "Real nodes run a kubelet, which needs root." >&2; exit 1; }
	$(MAKE) --no-print-directory tools build wheel
	@$(MANAGE) gateway
