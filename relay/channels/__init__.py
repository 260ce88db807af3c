"""Channels, their delivery ledger, and the inbox."""

from relay.channels.holds import execution_is_held

__all__ = ["execution_is_held"]
