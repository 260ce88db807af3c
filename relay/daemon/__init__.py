"""The process: signals, systemd, the broker connection, and a `Tenant` for its database."""
