"""How calls use the caller's connection: to write, to read one snapshot, and to wait for news."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path

from relay import clock
from relay.errors import InvalidArgument
from relay.executions import checks
from relay.files.changes import BLIND_POLL_S, WalWatch
from relay.sqlite.handle import Connection, Handle, explain_missing_table, handle
from relay.sqlite.transaction import own_or_nested, part_of_transaction

# A caller's deferred transaction waits for another writer only if its first statement is a write.
_TAKE_WRITE_LOCK = "UPDATE relay_meta SET epoch = epoch WHERE 0"

_APART = (
    "no transaction is open, and this connection's own writes wait for a commit, so the call would"
    " commit apart from them; {}, or put the connection in autocommit mode"
)

#: Beside an application that writes flat out, hints never stop. This bounds what they cost.
_LEAST_GAP_S = 0.002

#: The connection whose open writes a worker commits when its handler returns.
commits_with_handler: ContextVar[Connection] = ContextVar("relay_handlers_connection", default=None)


@contextmanager
def writing(conn: Connection, *, with_caller: bool = False) -> Iterator[tuple[Handle, int]]:
    """A transaction or a savepoint, and the time: read under the lock, which may take a while.

    `with_caller` is for a change that belongs with the caller's own, as a new job does with its
    order. sqlite3's `with conn:` leaves no trace until a write, so the call cannot tell that one
    will follow, nor that a commit will. It refuses where it would have to guess.
    """
    if with_caller and not isinstance(conn, Handle):
        is_handlers = commits_with_handler.get() is conn
        block: own_or_nested = part_of_transaction(conn, None if is_handlers else _APART)
    else:
        block = own_or_nested(conn)
    with explain_missing_table, block as db:
        db.write(_TAKE_WRITE_LOCK)
        yield db, clock.now_ms()


@contextmanager
def reading(conn: Connection) -> Iterator[Handle]:
    """One snapshot for all of the block's queries. It takes no write lock."""
    with explain_missing_table, handle(conn).borrowed() as db:
        ours = not db.in_transaction
        if ours:
            db.execute("BEGIN")
        try:
            yield db
        finally:
            if ours and db.in_transaction:
                db.execute("COMMIT")


def chances(
    conn: Connection, timeout: float | None, next_ms: Callable[[], float] | None = None
) -> Iterator[None]:
    """Yield at once, and whenever it is worth looking again, for `timeout` seconds or for ever.

    That is after any commit or, with `next_ms`, once the wall time that it returns has come.
    """
    allowed_s = math.inf
    if timeout is not None and timeout != math.inf:
        allowed_s = checks.duration_ms(timeout, "timeout") / 1000
    if allowed_s and handle(conn).in_transaction:
        raise InvalidArgument(
            "a call cannot wait inside a transaction, which sees no later commit;"
            " end the transaction first, or pass timeout=0"
        )
    woke_at_s = time.monotonic()
    ends_at_s = woke_at_s + allowed_s
    yield
    if time.monotonic() >= ends_at_s:
        return
    with handle(conn).borrowed() as db:
        # On an event loop there is no watch, because its wait blocks.
        sleep, file = db.sleep or time.sleep, None if db.sleep else db.file
    left_s = 0.0 if next_ms else math.inf
    # A late watch misses nothing, because its first waits are short ones.
    with closing(WalWatch(Path(file))) if file else nullcontext() as watch:
        while (now_s := time.monotonic()) < ends_at_s:
            if (too_soon_s := woke_at_s + _LEAST_GAP_S - now_s) > 0:
                sleep(too_soon_s)
            pause_s = min(ends_at_s - now_s, left_s)
            watch.wait(pause_s) if watch else sleep(min(pause_s, BLIND_POLL_S))
            woke_at_s = time.monotonic()
            if next_ms is None or (left_s := max(0, next_ms() - clock.now_ms()) / 1000) == 0:
                yield
