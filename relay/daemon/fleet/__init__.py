"""Many databases in one process. Each is closed, unless it has work."""
