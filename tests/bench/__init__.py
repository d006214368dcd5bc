"""Measures the release binaries beside gpu-dev 0.5.3's Python backend, in one sandbox."""
