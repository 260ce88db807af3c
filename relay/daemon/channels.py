"""The daemon's part in channels. `ActiveRelay` makes one of these, and runs it as any `Duty`."""

from relay.daemon.runtime import Duty


class Channels(Duty):
    pass
