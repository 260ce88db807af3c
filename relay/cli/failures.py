"""What a command says of an error."""

import apsw

from relay.errors import RelayError

#: Those that a file, a setting or a broker can cause.
FAILURES = (RelayError, apsw.Error, OSError)


def explain(error: Exception) -> str:
    """The cause and the remedy."""
    match error:
        case apsw.BusyError():
            return "the database stayed locked; end the application's long transaction, and retry"
        case apsw.SQLError():
            return f"a table is not as it was: {error}; run `relay doctor` with the same settings"
        case apsw.ConstraintError():
            return (
                f"a trigger or a constraint refused the relay's write: {error};"
                " mend or drop any that you have added to a relay_ table"
            )
        case apsw.Error():
            return f"SQLite failed: {error}; check the disk, and run `relay doctor`"
        case OSError():
            what = error.filename or "a write"
            return f"{what} failed: {error.strerror}; check the disk and the permissions"
    return str(error)
