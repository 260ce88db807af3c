"""Channels, their delivery ledger, and the inbox."""
