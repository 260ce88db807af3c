"""The daemon's part in executions. `ActiveRelay` makes one of these, and runs it as any `Duty`."""

from relay.daemon.runtime import Duty


class Executions(Duty):
    pass
