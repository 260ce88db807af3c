"""Noticing that a stream has lost messages, and sending those again."""
