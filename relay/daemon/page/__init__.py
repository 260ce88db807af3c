"""The status page at `/`."""

from relay.daemon.page.status import StatusPage

__all__ = ["StatusPage"]
