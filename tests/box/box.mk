.PHONY: test-box

BOX_TESTS ?= tests/box

# The boxes use the host network, so the whole test runs in a network that has only loopback.
test-box: tools build ## Log in to real boxes, on a real kubelet and containerd (needs root)
	@[ "$$(id -u)" = 0 ] || { echo "make test-box runs a kubelet, which needs root." >&2; exit 1; }
	ip=$$($(PYTHON) -m box.debian) && SANDBOX_PROFILE='$(PROFILE)' unshare --net \
		sh -c '"$$0" link set lo up && exec env "$$@"' "$$ip" $(PYTEST) $(BOX_TESTS)
