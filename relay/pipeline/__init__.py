"""One source's rows: read, order, publish, record. Start at `pipeline.py`."""
