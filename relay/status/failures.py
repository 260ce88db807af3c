"""What the daemon and the commands say of an error that a database has raised."""

from dataclasses import replace

import apsw

from relay.errors import ConfigError, RelayError
from relay.problems import ALTERED, BLOCKED, NOT_SERVED, Problem

#: Those that a file, a setting or a broker can cause.
FAILURES = (RelayError, apsw.Error, OSError)


def problem_of(error: BaseException) -> Problem:
    cause = f"SQLite failed: {error}"
    match error:
        case RelayError():
            problem = Problem.of(error, NOT_SERVED)
            is_refused = isinstance(error, ConfigError) and problem.code != ALTERED
            return replace(problem, voids_counts=is_refused)
        case apsw.BusyError():
            remedy = "end the transaction or the process that is holding it"
            return Problem(BLOCKED, "the database stayed locked", remedy)
        case apsw.SQLError():
            cause = f"a table is not as it was: {error}"
            remedy = "run `relay doctor` with the same settings"
        case apsw.ConstraintError():
            cause = f"a trigger or a constraint refused the relay's write: {error}"
            remedy = "repair or drop any that you have added to a relay_ table"
        case apsw.CorruptError() | apsw.NotADBError():
            remedy = "restore the database from a backup"
            return Problem(NOT_SERVED, cause, remedy, voids_counts=True)
        case apsw.Error():
            remedy = "check the file, its permissions and the disk's free space"
        case OSError():
            cause = f"{error.filename or 'a write'} failed: {error.strerror}"
            remedy = "check the permissions and the disk's free space"
        case _:
            cause = f"{type(error).__name__}: {error}"
            remedy = "this is a bug in the relay, so please report it"
    return Problem(NOT_SERVED, cause, remedy)


def explain(error: BaseException) -> str:
    """The cause and the remedy."""
    return str(error if isinstance(error, RelayError) else problem_of(error))
