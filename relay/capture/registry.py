"""What the database remembers of each captured table. Any driver will do."""

import re
import secrets
from contextlib import suppress
from enum import StrEnum
from urllib.parse import quote, unquote

from msgspec import DecodeError, Struct, field, json
from msgspec.structs import astuple, replace

from relay.capture.definition import Definition
from relay.schema.schema import has_part
from relay.sqlite.handle import Handle

_COMMENT = re.compile(r"/\* relay capture \d+ (\S+) \*/")
_INSERT_TRIGGER = "SELECT sql FROM main.sqlite_master WHERE type = 'trigger' AND name = ?"
_NUMBERED = """
SELECT DISTINCT CAST(substr(name, 15) AS INTEGER) FROM main.sqlite_master
WHERE name GLOB 'relay_capture_[0-9]*'
"""
_HIGHEST = """
SELECT max(id) FROM main.relay_captures
UNION ALL SELECT max(capture) FROM main.relay_capture_digests
"""


class Phase(StrEnum):
    #: The digests are deleted. A `t` event is then due, once every earlier event is finished.
    RESET = "reset"
    #: The `t` is in the outbox, and nothing follows it until it is published.
    BARRIER = "barrier"
    BACKFILL = "backfill"
    LIVE = "live"
    #: A check looks for digests that have no row, and then for rows that differ from theirs.
    CHECK_DIGESTS = "check digests"
    CHECK_ROWS = "check rows"

    @property
    def is_resetting(self) -> bool:
        return self in (Phase.RESET, Phase.BARRIER)

    @property
    def is_checking(self) -> bool:
        return self in (Phase.CHECK_DIGESTS, Phase.CHECK_ROWS)


class Undigested(StrEnum):
    """What a row with no digest is. Unless it is new, the next check only takes its digest."""

    NEW = "new"
    #: It is older than the capture, and nobody has asked for a backfill.
    UNSENT = "unsent"
    #: It was sent before digests were kept.
    SENT = "sent"


class Capture(Struct, frozen=True):
    """A row of `relay_captures`, whose SQL says more."""

    id: int
    definition: Definition
    phase: Phase = Phase.LIVE
    undigested: Undigested = Undigested.NEW
    inherited_sql: str | None = None
    is_new: bool = True
    salt: str = field(default_factory=lambda: secrets.token_hex(4))
    revision: int = 0
    position: int | bytes | None = None
    backfilled: int = 0
    #: The table's rows when the backfill began, once they are counted.
    backfill_total: int | None = None
    check_began_ms: int = 0
    check_version: int | None = None
    checked_at_ms: int | None = None
    checked_version: int | None = None
    #: Those of the latest check, and of all checks those that followed no DDL.
    differences: int = 0
    unexplained: int = 0
    #: When a migration last touched the table, and how many rows were sent for it.
    migrated_at_ms: int | None = None
    migration_events: int = 0
    #: Why a consumer's copy may differ from the table until the next reset.
    doubt: str | None = None
    #: Why the last try to read its rows failed.
    error: str | None = None

    @property
    def table(self) -> str:
        return self.definition.table

    @property
    def subject(self) -> str:
        return self.definition.subject

    @property
    def is_migrating(self) -> bool:
        """Whether no whole check has followed its last migration."""
        return (self.migrated_at_ms or 0) > (self.checked_at_ms or 0)

    def name_of(self, part: str) -> str:
        """The name of its table of notes, or of one of its triggers."""
        return f"relay_capture_{self.id}_{part}"

    @property
    def notes(self) -> str:
        return self.name_of("notes")

    @property
    def as_comment(self) -> str:
        """The copy that a trigger carries, in case `relay_captures` is emptied or dropped."""
        return f"/* relay capture {self.id} {quote(json.encode(self.definition), '{}[]:,')} */"

    def restarted(self, phase: Phase) -> "Capture":
        """At the start of a reset or a backfill. A reset that is under way ends in one anyway."""
        if self.phase.is_resetting and phase is Phase.BACKFILL:
            return self
        # Only a `t` removes from a copy the rows that were sent with no digest, and then deleted.
        is_inherited = self.undigested is Undigested.SENT and phase is Phase.BACKFILL
        started = replace(self, phase=phase, position=None, backfilled=0, backfill_total=None)
        started = replace(started, is_new=self.is_new and phase is Phase.BACKFILL)
        return started if is_inherited else replace(started, undigested=Undigested.NEW)


_FIELDS = Capture.__struct_fields__
_SELECT = f"SELECT {', '.join(_FIELDS)} FROM main.relay_captures WHERE id = ?"
_SAVE = f"""
REPLACE INTO main.relay_captures ({", ".join(_FIELDS)}, name) VALUES ({"?, " * len(_FIELDS)}?)
"""


def stored_ids(db: Handle, where: str = "1") -> list[int]:
    return [id_ for (id_,) in db.execute(f"SELECT id FROM main.relay_captures WHERE {where}")]


def installed_ids(db: Handle) -> list[int]:
    return [id_ for (id_,) in db.execute(_NUMBERED)]


def get(db: Handle, id_: int) -> Capture | None:
    """One that only its trigger remembers has revision 0, and starts with a reset."""
    for _, definition, phase, undigested, *rest in db.execute(_SELECT, (id_,)):
        decoded = json.decode(definition, type=Definition)
        return Capture(id_, decoded, Phase(phase), Undigested(undigested), *rest)
    triggers = db.execute(_INSERT_TRIGGER, (f"relay_capture_{id_}_insert",))
    if comment := _COMMENT.search(triggers[0][0] if triggers else ""):
        with suppress(DecodeError):
            definition = json.decode(unquote(comment[1]), type=Definition)
            return Capture(id_, definition).restarted(Phase.RESET)
    return None


def everything(db: Handle) -> list[Capture]:
    ids = sorted({*stored_ids(db), *installed_ids(db)}) if has_part(db, "capture") else []
    return [capture for id_ in ids if (capture := get(db, id_))]


def find(db: Handle, table: str) -> Capture | None:
    """The capture of that name, or else the one whose triggers are on that table."""
    found = db.execute("SELECT id FROM main.relay_captures WHERE name = ?", (table,))
    found = found or db.execute(f"{_NUMBERED} AND tbl_name = ? COLLATE NOCASE", (table,))
    return get(db, found[0][0]) if found else None


def unused_id(db: Handle) -> int:
    """A removal that was interrupted may have left digests."""
    return 1 + max([*installed_ids(db), *(id_ or 0 for (id_,) in db.execute(_HIGHEST))])


def save(db: Handle, capture: Capture) -> Capture:
    saved = replace(capture, revision=capture.revision + 1)
    id_, definition, phase, undigested, *rest = astuple(saved)
    text = json.encode(definition).decode()
    db.execute(_SAVE, (id_, text, phase.value, undigested.value, *rest, saved.table))
    return saved


def is_current(db: Handle, capture: Capture) -> bool:
    """Whether nobody has written it since it was read."""
    sql = "SELECT 1 FROM main.relay_captures WHERE id = ? AND salt = ? AND revision = ?"
    return bool(db.execute(sql, (capture.id, capture.salt, capture.revision)))


def reset_all(db: Handle) -> None:
    """Have each table sent again, after a `t`."""
    for capture in everything(db):
        save(db, capture.restarted(Phase.RESET))
