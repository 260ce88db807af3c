"""`make soak`. Start at `__main__.py`."""
