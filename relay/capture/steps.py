"""One short step for one table: what to put in the outbox next.

A step reads one snapshot without the write lock, and is written afterwards. Steps follow one
another, so a later event never has an older row. Whatever changes after the snapshot has a note
that the step leaves alone, and a step that is never written is simply read again.
"""

from contextlib import closing
from dataclasses import dataclass

import apsw
from msgspec.structs import replace

from relay.capture import groups, registry
from relay.capture.events import Events
from relay.capture.groups import Group
from relay.capture.registry import Capture, Phase
from relay.capture.rows import LARGEST_VALUE_BYTES, Note, Rows, Values

STEP_ROWS = 1000
_STEP_BYTES = 1024 * 1024
#: How far a backfill may be ahead of the broker, in small events.
_WINDOW = 8000
#: Every change to one of the rows that share a key sends them all.
_MOST_SHARING = 100


@dataclass
class Step:
    rows: Rows
    before: Capture
    after: Capture
    changes: Group | None = None
    backfill: Group | None = None
    #: The notes up to this id are dealt with.
    through: int = 0
    position: Values | None = None
    #: Whether another step can follow at once.
    has_more: bool = False

    @property
    def is_empty(self) -> bool:
        return self.after == self.before and not self.through

    def write(self, conn: apsw.Connection) -> None:
        for group in filter(None, (self.changes, self.backfill)):
            group.write(conn)
        if self.through:
            sql = f"DELETE FROM main.{self.before.notes} WHERE id BETWEEN 1 AND ?"
            conn.execute(sql, (self.through,))
        if self.position is not None:
            self.rows.set_position(conn, self.position)
        if self.after != self.before:
            registry.save(conn, self.after)


def next_step(conn: apsw.Connection, capture: Capture, rows: Rows) -> Step:
    step = Step(rows, capture, replace(capture, error=None))
    if capture.phase.is_resetting:
        _reset(conn, step)
        return step
    _changes(conn, step)
    if capture.phase is Phase.BACKFILL and groups.backfill_ahead(conn, capture.subject) < _WINDOW:
        _backfill(conn, step)
    return step


def _reset(conn: apsw.Connection, step: Step) -> None:
    if groups.any_open(conn, step.before.subject):
        return
    step.has_more = True
    if step.before.phase is Phase.BARRIER:
        step.after = replace(step.after, phase=Phase.BACKFILL)
        return
    events = Events(step.rows, conn.filename)
    events.add(b"t", (), None, events.at_ms)
    step.changes = _group(step, events)
    step.after = replace(step.after, phase=Phase.BARRIER, doubt=None)


def _changes(conn: apsw.Connection, step: Step) -> None:
    rows = step.rows
    if not (notes := rows.notes(conn, STEP_ROWS)):
        return
    firsts: dict[object, Note] = {}
    ops: dict[object, str] = {}
    for note in notes:
        exact = _exactly(note.key)
        firsts.setdefault(exact, note)
        ops[exact] = ops.get(exact, "") + note.op
    gone, present = Events(rows, conn.filename), Events(rows, conn.filename)
    step.through, step.has_more = notes[-1].id, len(notes) == STEP_ROWS
    with closing(rows.named_by(conn, list(firsts.values()))) as found:
        for (exact, note), row in zip(firsts.items(), found, strict=True):
            if gone.size + present.size >= _STEP_BYTES:
                step.through, step.has_more = note.id - 1, True
                break
            if None in note.key:
                _send_sharing(conn, step, present, b"c", note.key, note.at_ms)
            elif _exactly(rows.key_of(row)) != exact:
                gone.add(b"d", note.key, None, note.at_ms)
            elif ops[exact].strip("x"):
                present.add(b"c" if "c" in ops[exact] else b"u", note.key, row, note.at_ms)
    # A row that has taken the place of another comes after it, for a copy with the same indexes.
    gone.extend(present)
    step.changes = _group(step, gone)


def _backfill(conn: apsw.Connection, step: Step) -> None:
    rows, capture = step.rows, step.before
    events, sent, phase = Events(rows, conn.filename), 0, Phase.LIVE
    with closing(rows.after(conn, rows.position(conn) if capture.backfilled else None)) as found:
        for row in found:
            if sent == STEP_ROWS or events.size >= _STEP_BYTES:
                phase, step.has_more = Phase.BACKFILL, True
                break
            key = rows.key_of(row)
            if None not in key:
                events.add(b"r", key, row, events.at_ms)
            elif key != step.position:
                _send_sharing(conn, step, events, b"r", key, events.at_ms)
            step.position, sent = key, sent + 1
    step.backfill = _group(step, events, is_backfill=True)
    step.after = replace(step.after, phase=phase, backfilled=capture.backfilled + sent)


def _send_sharing(
    conn: apsw.Connection, step: Step, events: Events, op: bytes, key: Values, at_ms: int
) -> None:
    """No event can name one of the rows whose key has a NULL, so they are replaced together."""
    found = step.rows.sharing(conn, key, _MOST_SHARING + 1)
    if len(found) > _MOST_SHARING:
        doubt = f"over {_MOST_SHARING} rows share a key with NULL in it, and are not sent"
        step.after = replace(step.after, doubt=doubt)
        return
    keys = [key, *map(step.rows.key_of, found)]
    for spelling in {_exactly(each): each for each in keys}.values():
        events.add(b"d", spelling, None, at_ms)
    for row in found:
        events.add(op, step.rows.key_of(row), row, at_ms)


def _group(step: Step, events: Events, *, is_backfill: bool = False) -> Group:
    if events.lack_a_value:
        doubt = f"a value of over {LARGEST_VALUE_BYTES // 2**20} MiB was left out of an event"
        step.after = replace(step.after, doubt=doubt)
    return Group(step.before.subject, events, is_backfill=is_backfill)


def _exactly(key: Values) -> object:
    """To Python and SQLite 1 equals 1.0, but events spell them differently."""
    return key, *map(type, key)
