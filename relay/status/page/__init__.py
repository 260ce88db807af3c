"""The status page at `/`. Start at `layout.py`."""
