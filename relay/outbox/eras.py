"""A database's identity: what its messages are called on the broker.

Among many databases, a message id is sent behind the database's identity, so that two which choose
the same id are both stored. With a relay of its own, it is sent as it is. A published row has the
identity that it went with.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap, takewhile
from typing import Self

import apsw
from msgspec import DecodeError, Struct, json
from msgspec.structs import astuple, replace

from relay.clock import now_ms
from relay.outbox.own import OwnTable
from relay.outbox.row import Row
from relay.outbox.source import Repairable
from relay.outbox.subjects import as_token
from relay.outbox.view import IN_IDS, START, id_list
from relay.sqlite.transaction import transaction

_COLUMNS = "prefix, name, subject_template, file, restored_at_ms"
_ALL = f"SELECT {_COLUMNS} FROM main.relay_identities ORDER BY number DESC"
_BEGIN = f"INSERT INTO main.relay_identities ({_COLUMNS}) VALUES (?, ?, ?, ?, ?)"

_FIRST_PENDING = """
SELECT CAST(concat_ws(' ', id, created_at_ms, message_id) AS BLOB), CAST(created_at_ms AS INTEGER)
FROM main.relay_outbox WHERE status = 'pending' ORDER BY id LIMIT 1
"""
_ROW = """
SELECT last_id, (
    SELECT CAST(created_at_ms AS INTEGER) FROM main.relay_outbox WHERE id = coalesce(?, last_id))
FROM (SELECT coalesce(max(seq), 0) AS last_id FROM main.sqlite_sequence WHERE name = 'relay_outbox')
"""
_IDENTITY_BYTES = 8
_SUBJECT = "{subject}"
_RESTORES_NOTED = 16


class Era(Struct, frozen=True):
    """With no arguments, that of a relay of its own."""

    #: The identity, as it stands before each message id.
    prefix: str = ""
    name: str | None = None
    subject_template: str | None = None
    #: Tells the file that got this identity from a copy of it.
    file: str | None = None
    #: Rows that were created before this were in a backup, and go with an earlier identity.
    restored_at_ms: int | None = None

    def subject(self, subject: str) -> str:
        if self.subject_template is None or self.name is None:
            return subject
        fields = {"{database}": as_token(self.name.encode()), _SUBJECT: subject}
        return ".".join(fields.get(each, each) for each in self.subject_template.split("."))

    def own_subject(self, sent: str) -> str | None:
        head, _, tail = self.subject(_SUBJECT).partition(_SUBJECT)
        subject = sent.removeprefix(head).removesuffix(tail)
        return subject if self.subject(subject) == sent else None


class Sighting(Struct, frozen=True):
    """A database as the relay last closed it. It is kept outside, where no restore reaches it."""

    prefix: str
    file: str | None
    at_ms: int
    #: The highest id that the outbox had given out, and when that row was made, if it was there.
    last_id: int
    created_at_ms: int | None
    #: The latest of `History.restores`.
    restores: Sequence[tuple[int, str]] = ()

    @classmethod
    def of(cls, conn: apsw.Connection, era: Era) -> Self:
        last_id, created_at_ms = conn.execute(_ROW, (None,)).get
        restores = History(conn).restores[:_RESTORES_NOTED] if era.restored_at_ms else ()
        return cls(era.prefix, era.file, now_ms(), last_id, created_at_ms, restores)

    @classmethod
    def decode(cls, note: bytes) -> Self | None:
        try:
            return json.decode(note, type=cls)
        except DecodeError:
            return None

    def encode(self) -> bytes:
        return json.encode(self)

    def was_undone(self, conn: apsw.Connection, file: str | None) -> bool:
        """Whether that same file has been put back to an earlier state."""
        last_id, created_at_ms = conn.execute(_ROW, (self.last_id,)).get
        is_another_row = created_at_ms not in (None, self.created_at_ms)
        is_earlier = last_id < self.last_id or is_another_row or self._has_restores_beyond(conn)
        return file == self.file and is_earlier

    def _has_restores_beyond(self, conn: apsw.Connection) -> bool:
        return bool(self.restores) and self.prefix not in identities(conn)

    def recall_restores(self, conn: apsw.Connection, era: Era) -> None:
        """A backup can have rows from after a restore, and not yet the identity that they got."""
        known = identities(conn)
        if any(prefix in known for _, prefix in self.restores):
            unknown = takewhile(lambda restore: restore[1] not in known, self.restores)
            for at_ms, prefix in reversed(list(unknown)):
                enter(conn, replace(era, prefix=prefix, file=None, restored_at_ms=at_ms))


def current(conn: apsw.Connection) -> Era:
    return next(iter(_newest_first(conn)), Era())


def is_plain(conn: apsw.Connection) -> bool:
    """Whether every message has always been sent as its row has it."""
    return not _newest_first(conn)


def sent_bare(conn: apsw.Connection) -> str:
    """SQL for whether a view's row was sent with no identity, or else would be."""
    return "1" if is_plain(conn) else f"({_prefix(conn)} = '')"


def first_identity(conn: apsw.Connection) -> str | None:
    """It owns what was sent with none. A later copy of the file has it too."""
    return next(iter(identities(conn)), None)


def sent_id(conn: apsw.Connection) -> str:
    """SQL for the id that a view's row was sent with, or else would be."""
    return "message_id" if is_plain(conn) else f"({_prefix(conn)} || message_id)"


def prefixes(views: Sequence[str], conn: apsw.Connection) -> set[bytes]:
    """The identities that the rows of those queries were sent with, or else would be."""
    if is_plain(conn):
        return {b""}
    select = f"SELECT DISTINCT CAST({_prefix(conn)} AS BLOB) FROM"
    return {prefix for view in views for (prefix,) in conn.execute(f"{select} ({view})")}


def given_id(conn: apsw.Connection, sent: str) -> str | None:
    """The message id in an id that was sent behind one of this database's identities."""
    identity, colon, rest = sent.partition(":")
    return rest if identity + colon in identities(conn) else None


def enter(conn: apsw.Connection, era: Era) -> Era:
    """Only the relay that holds the lock may. It writes nothing if the era goes on."""
    if era != current(conn):
        with transaction(conn):
            conn.execute(_BEGIN, astuple(era))
    return era


def identified(
    conn: apsw.Connection, era: Era, last: Sighting | None, claim: Callable[[str], bool]
) -> Era:
    """With the identity that the file has had, if `claim` allows it, or else with a new one.

    An earlier state of the database under its name is a restore, and the backup's rows keep the
    identity that they may have gone with. A copy under another name is another customer, and all
    its unsent rows are new. `last` is what was last seen under this name.
    """
    had = next((each for each in _newest_first(conn) if each.prefix), None)
    # Every row of a backup that may have been sent is older, and every row since is newer.
    since_ms = max(_born_at_ms(era.file or ""), last.at_ms if last else 0)

    def restored() -> Era:
        if last:
            last.recall_restores(conn, era)
        return replace(era, prefix=_new_identity(), restored_at_ms=since_ms)

    if had and had.file == era.file and not (last and last.was_undone(conn, era.file)):
        era = replace(era, prefix=had.prefix, restored_at_ms=had.restored_at_ms)
    elif had and (had.name == era.name or (last and last.prefix in identities(conn))):
        era = restored()
    elif first := conn.execute(_FIRST_PENDING).get:
        # A backup that was taken before the relay met the file comes to the same identity.
        seed = hashlib.blake2b(f"{era.name}\0".encode() + first[0], digest_size=_IDENTITY_BYTES)
        era = replace(era, prefix=f"{seed.hexdigest()}:")
        if (first[1] or since_ms) < since_ms:
            enter(conn, replace(era, file=None))
            era = restored()
    while not (era.prefix and claim(era.prefix)):
        era = replace(era, prefix=_new_identity(), restored_at_ms=None)
    return era


def foreseen(conn: apsw.Connection, name: str, subject_template: str | None) -> Era:
    """Like the one in which its pending rows will go. Only one of many databases has a name."""
    era = current(conn)
    if not name:
        return era
    return Era(era.prefix or _new_identity(), name, subject_template or era.subject_template)


def resend(conn: apsw.Connection, source: Repairable, ids: list[int], keep_ids: bool) -> None:
    """Have published rows sent again, with the ids that they had or behind the first identity."""
    first = None if keep_ids else first_identity(conn)
    if not (keep_ids or first):
        source.resend(conn, ids)
        return
    sql = f"SELECT {_prefix(conn)}, id FROM ({source.rows}) WHERE id {IN_IDS} ORDER BY id"
    kept = [(first or had, id_) for had, id_ in conn.execute(sql, id_list(ids))]
    top = conn.execute(OwnTable.top).get
    source.resend(conn, ids)
    if not isinstance(source, OwnTable):
        # Another table's rows go as copies in the relay's own.
        sql = "SELECT id FROM main.relay_outbox WHERE id > ? ORDER BY id"
        copies = conn.execute(sql, (START if top is None else top,))
        kept = [(prefix, id_) for (prefix, _), (id_,) in zip(kept, copies, strict=True)]
    conn.executemany("UPDATE main.relay_outbox SET identity = ? WHERE id = ?", kept)


def renew(conn: apsw.Connection, ids: list[int]) -> None:
    """Have pending rows go with the present identity, although they are older than a restore."""
    sql = f"""UPDATE main.relay_outbox SET identity = :identity
        WHERE id {IN_IDS} AND status = 'pending' AND identity IS NULL"""
    conn.execute(sql, {**id_list(ids), "identity": current(conn).prefix})


class History:
    """The identities that unsent rows go with."""

    def __init__(self, conn: apsw.Connection) -> None:
        every = _newest_first(conn)
        self.era = era = every[0] if every else Era()
        self.is_plain = not every
        # An identity goes with the name that it last had. A copy and its original both resend the
        # rows that they share, and the broker keeps the first to arrive, so the two must be alike.
        newest_first = [each for each in every if each.prefix]
        names: dict[str, str | None] = {}
        for each, later in zip(newest_first, [None, *newest_first], strict=False):
            # What a backup had belongs to the database that was restored from it.
            name = names[later.prefix] if later and later.restored_at_ms else each.name
            names.setdefault(each.prefix, name)
        # What was sent with none belongs to the first.
        names[""] = next(reversed(names.values()), None)
        self._eras = {p: replace(era, prefix=p, name=era.name and n) for p, n in names.items()}
        #: Each way in which a subject may have been sent.
        self.forms = {each.subject(_SUBJECT) for each in (*every, *self._eras.values())}
        #: Newest first, each identity with the time from which rows have it.
        self.restores = [
            (each.restored_at_ms or 0, each.prefix) for each in newest_first if era.restored_at_ms
        ]

    def subjects(self, subject: str) -> tuple[str, ...]:
        return tuple(form.replace(_SUBJECT, subject) for form in self.forms)

    def may_have_sent(self, subject: str, sent: str) -> bool:
        return sent in (subject, *self.subjects(subject))

    def group(self, rows: list[Row]) -> Mapping[Era, list[Row]]:
        """A row that is resent, or that a backup had, keeps the identity that it went with."""
        if not self.restores and all(row.identity is None for row in rows):
            return {self.era: rows}
        found = defaultdict(list)
        for row in rows:
            made_ms = row.due_at_ms if row.created_at_ms is None else row.created_at_ms
            earlier = (prefix for at_ms, prefix in self.restores if made_ms and at_ms <= made_ms)
            prefix = next(earlier, self.era.prefix) if row.identity is None else row.identity
            found[prefix].append(row)
        return {self._eras.get(prefix, self.era): some for prefix, some in found.items()}


def _prefix(conn: apsw.Connection) -> str:
    """SQL for the identity of a view's row, by the rules of `History.group`."""
    history = History(conn)
    cases = [
        f"WHEN created_at_ms + 0 >= {max(1, at_ms)} THEN {apsw.format_sql_value(prefix)}"
        for at_ms, prefix in history.restores
    ]
    return f"""coalesce(identity, CASE WHEN status = 'published' THEN ''
        {" ".join(cases)} ELSE {apsw.format_sql_value(history.era.prefix)} END)"""


def _born_at_ms(file: str) -> int:
    """A file is told by its inode, a colon, and its time of birth in seconds if that is known."""
    seconds = file.partition(":")[2]
    return int(float(seconds) * 1000) if seconds else 0


def _new_identity() -> str:
    return f"{os.urandom(_IDENTITY_BYTES).hex()}:"


def identities(conn: apsw.Connection) -> dict[str, str | None]:
    """The latest name of each identity, oldest identity first."""
    return {each.prefix: each.name for each in reversed(_newest_first(conn)) if each.prefix}


def _newest_first(conn: apsw.Connection) -> list[Era]:
    return list(starmap(Era, conn.execute(_ALL)))
