"""The sandbox of the end-to-end tests."""

from e2e.conftest import sandbox, service

__all__ = ["sandbox", "service"]
