"""The outbox: what producers write, the sources that the pump reads, and operator queries."""
