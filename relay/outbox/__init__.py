"""The outbox: what producers write, the sources that the pipeline reads, and operator queries."""
