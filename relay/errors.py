"""Every error that the relay raises on purpose. Each message gives the cause and the remedy."""


class RelayError(Exception):
    """The root of them all."""


class ConfigError(RelayError):
    """A setting or a file is wrong, and trying again will not mend it."""


class DatabaseError(RelayError):
    """The database cannot be used at the moment."""


class BrokerError(RelayError):
    """The broker could not be reached, or refused a request."""


class InvalidArgument(RelayError, ValueError):
    """A call was given a value that it cannot use. Nothing was changed."""


class InvalidMessage(InvalidArgument):
    """A message can never be sent as it stands."""


class NotInTransaction(RelayError):
    """A write would commit by itself, apart from the change that it belongs to."""


class NotFound(RelayError, LookupError):
    """Nothing has the given id or name."""


class IllegalTransition(RelayError):
    """The call is not allowed in the present state. Nothing was changed."""


class LeaseLost(RelayError):
    """The lease is stale, expired or spent. Nothing was changed."""
