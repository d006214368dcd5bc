# See docs/performance.md.

.PHONY: bench

bench: tools ## Measure beside gpu-dev's Python backend [ONLY='refresh reserve'] [NODES=30] [BASELINE=0]
	$(MAKE) build PROFILE=release
	cargo build --locked --release -p gpuslice-core --examples
	@$(PYTHON) -m bench $(ONLY) $(if $(NODES),--nodes $(NODES)) $(if $(filter 0,$(BASELINE)),--alone)
