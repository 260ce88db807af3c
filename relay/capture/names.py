"""The application's names, as SQLite compares them and as parts of SQL, subjects and commands."""

import string

from relay.outbox.subjects import as_token, check_subject
from relay.text import shell

_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def fold(name: str) -> str:
    """SQLite ignores the case of ASCII letters, and of no others."""
    return name.translate(_LOWER)


def unquoted(token: str) -> str:
    if token[0] == "[":
        return token[1:-1]
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in "\"'`" else token


def command(*words: str) -> str:
    """A remedy that can be pasted into a shell."""
    return f"`{shell('relay', 'capture', *words)}`"


def subject_of(prefix: str, table: str) -> str:
    return check_subject(f"{prefix}.{as_token(table.encode())}")
