"""A table's next short step, for the daemon and for `relay capture verify` alike.

A step reads one snapshot without the write lock, and is written afterwards, unless another was
written first. So a later event never has an older row. Whatever changes after the snapshot has a
note that the step leaves alone, and a step that is never written is simply read again.

Each event is written with its row's digest. A check compares the table with those, and so finds
whatever the triggers have missed, by whichever means.
"""

from contextlib import closing
from operator import itemgetter
from typing import Any

import apsw
from msgspec.structs import replace

from relay.capture import digests, groups, registry
from relay.capture.digests import Packed, Values, digest_of, packed, unpacked
from relay.capture.events import Events, as_object
from relay.capture.registry import Capture, Phase, Undigested
from relay.capture.rows import LARGEST_VALUE_BYTES, UNAVAILABLE, Note, Rows
from relay.sqlite.handle import handle

STEP_ROWS = 1000
_STEP_BYTES = 1024 * 1024
#: How far a backfill or a check may be ahead of the broker, in small events.
_WINDOW = 8000
#: Every change to one of the rows that share a key sends them all.
_MOST_SHARING = 100
_TOO_MANY_SHARING = f"over {_MOST_SHARING} rows share a key with NULL in it, and are not sent"
_TOO_LARGE = f"a value of over {LARGEST_VALUE_BYTES // 2**20} MiB was left out of an event"
_UNAVAILABLE = UNAVAILABLE.encode()
_HAS_TABLE = "SELECT 1 FROM main.sqlite_master WHERE name = ?"

#: By key, its values and the JSON of its rows, one on a line. A key with no row has no text.
Texts = dict[Packed, tuple[Values, bytes]]


class Step:
    def __init__(self, conn: apsw.Connection, rows: Rows, before: Capture) -> None:
        self._conn, self._rows = conn, rows
        self._version: int = conn.pragma("schema_version")
        self._limit, self._bytes_read = min(STEP_ROWS, rows.most_keys), 0
        self._digests: dict[Packed, int | None] = {}
        self._writes: list[tuple[str, dict[str, Any]]] = []
        self.before = self.after = before
        #: Whether another step can follow at once.
        self.has_more = False
        self.has_checked = False

    @property
    def is_empty(self) -> bool:
        return self.after == self.before and not self._writes

    @property
    def only_reads(self) -> bool:
        """Whether nothing would be lost by going on from it without writing it."""
        return not self._writes and self.after.phase.is_checking and not self.before.error

    def read(self, start: Capture, may_check: bool) -> None:
        """`start` is the stored capture, or one whose check has got further."""
        self.after = replace(start, error=None)
        phase = start.phase
        if phase.is_resetting:
            self._reset()
            return
        self._changes()
        # With notes left, a check would take their rows for differences.
        is_checking = phase.is_checking and may_check and not self.has_more
        is_scanning = is_checking or phase is Phase.BACKFILL
        if is_scanning and groups.scan_ahead(self._conn, start.subject) < _WINDOW:
            events = self._events()
            scan = self._check if is_checking else self._backfill
            scan(events)
            self._writes += groups.writes(start, events, is_scan=True)
        self._writes += digests.writes(start.id, self._digests)

    def write(self, conn: apsw.Connection) -> bool:
        """False if a command, another step or a migration has overtaken it."""
        db, has_had_ddl = handle(conn), conn.pragma("schema_version") != self._version
        has_notes = not has_had_ddl or db.execute(_HAS_TABLE, [self.before.notes])
        if not (has_notes and registry.is_current(db, self.before)):
            return False
        for sql, values in self._writes:
            conn.execute(sql, values)
        registry.save(db, self.after)
        return True

    def _set(self, **fields: Any) -> None:
        self.after = replace(self.after, **fields)

    def _events(self) -> Events:
        return Events(self._rows.shape, self._conn.filename)

    def _reset(self) -> None:
        capture = self.after
        if capture.phase is Phase.RESET and digests.keys_after(self._conn, capture.id, None, 1):
            self._writes.append(digests.forgetting(capture.id, digests.STEP_DIGESTS))
        elif groups.any_open(self._conn, capture.subject):
            return
        elif capture.phase is Phase.BARRIER:
            self._set(phase=Phase.BACKFILL)
        else:
            events = self._events()
            events.add(b"t", (), b"null", events.at_ms)
            self._writes += groups.writes(capture, events, is_scan=False)
            self._set(phase=Phase.BARRIER, doubt=None)
        self.has_more = True

    def _changes(self) -> None:
        if not (notes := self._rows.notes(self._conn, self._limit)):
            return
        firsts: dict[Packed, Note] = {}
        ops: dict[Packed, str] = {}
        for note in notes:
            firsts.setdefault(name := packed(note.key), note)
            ops[name] = ops.get(name, "") + note.op
        events, through = self._events(), notes[-1].id
        self.has_more = len(notes) == self._limit
        with closing(self._rows.find(self._conn, [note.key for note in firsts.values()])) as found:
            for (name, note), row in zip(firsts.items(), found, strict=True):
                if self._bytes_read >= _STEP_BYTES:
                    through, self.has_more = note.id - 1, True
                    break
                op = b"c" if "c" in ops[name] else b"u"
                for each, (key, text) in self._texts(note.key, row).items():
                    has_changed = not text or None in key or ops[name].strip("x")
                    if has_changed and each not in self._digests:
                        self._send(events, op, each, key, text, note.at_ms)
        self._writes += groups.writes(self.after, events, is_scan=False)
        sql = f"DELETE FROM main.{self.before.notes} WHERE id <= :through"
        self._writes.append((sql, {"through": through}))

    def _backfill(self, events: Events) -> None:
        texts, position = self._next_rows()
        for name, (key, text) in texts.items():
            self._send(events, b"r", name, key, text, events.at_ms)
        self._set(position=position, backfilled=self.after.backfilled + len(texts))
        if self.after.is_migrating:
            self._set(migration_events=self.after.migration_events + len(texts))
        if position is None:
            self._set(phase=Phase.LIVE)
        self.has_more = True

    def _check(self, events: Events) -> None:
        capture, differences, self.has_checked = self.after, 0, True
        read = self._next_rows if capture.phase is Phase.CHECK_ROWS else self._next_missing
        texts, position = read()
        known = digests.read(self._conn, capture.id, texts)
        for (name, (key, text)), sent in zip(texts.items(), known, strict=True):
            if (digest := digest_of(text)) == sent or name in self._digests:
                continue
            if sent is None and capture.undigested is not Undigested.NEW:
                self._digests[name] = digest
            else:
                self._send(events, b"c" if sent is None else b"u", name, key, text, events.at_ms)
                differences += 1
        if differences:
            self._count(differences)
        self._set(position=position)
        if position is None and capture.phase is Phase.CHECK_DIGESTS:
            self._set(phase=Phase.CHECK_ROWS)
        elif position is None:
            self._set(checked_at_ms=capture.check_began_ms, checked_version=capture.check_version)
            self._set(phase=Phase.LIVE, undigested=Undigested.NEW)
        self.has_more = self.after.phase.is_checking

    def _count(self, found: int) -> None:
        capture = self.after
        self._set(differences=capture.differences + found)
        if capture.checked_version == self._version:
            self._set(unexplained=capture.unexplained + found)
        elif capture.is_migrating:
            self._set(migration_events=capture.migration_events + found)
        else:
            # This migration has left no trace but its differences.
            self._set(migrated_at_ms=capture.check_began_ms, migration_events=found)

    def _next_rows(self) -> tuple[Texts, Packed | None]:
        """The table's next rows, and the position after them. None at its end."""
        rows, position, texts = self._rows, self.after.position, Texts()
        start = None if position is None else unpacked(position)
        with closing(rows.after(self._conn, start)) as found:
            for count, row in enumerate(found):
                if count == self._limit or (count and self._bytes_read >= _STEP_BYTES):
                    return texts, position
                name = packed(key := rows.key_of(row))
                if None not in key:
                    texts[name] = key, self._text(row)
                elif name != position:
                    texts |= self._texts(key, row)
                position = name
        return texts, None

    def _next_missing(self) -> tuple[Texts, Packed | None]:
        """Likewise, those of the next digests' keys that may have no row."""
        names = digests.keys_after(self._conn, self.after.id, self.after.position, self._limit)
        keys, texts = list(map(unpacked, names)), Texts()
        found = list(self._rows.find(self._conn, keys, only_key=True))
        for name, key, its_key in zip(names, keys, found, strict=True):
            if None in key:
                texts |= self._texts(key, ())
            elif packed(its_key) != name:
                texts[name] = key, b""
            if self._bytes_read >= _STEP_BYTES:
                return texts, name
        return texts, names[-1] if len(names) == self._limit else None

    def _texts(self, key: Values, row: Values) -> Texts:
        """For a key, given the row that the index has for it. One with a NULL may have many."""
        rows, name = self._rows, packed(key)
        if None not in key:
            return {name: (key, self._text(row) if packed(rows.key_of(row)) == name else b"")}
        if len(found := rows.sharing(self._conn, key, _MOST_SHARING + 1)) > _MOST_SHARING:
            self._set(doubt=_TOO_MANY_SHARING)
            return {}
        texts = {name: (key, b"")}
        for text, row in sorted(zip(map(self._text, found), found, strict=True), key=itemgetter(0)):
            each = rows.key_of(row)
            earlier = texts.get(packed(each), (each, b""))[1]
            texts[packed(each)] = each, b"\n".join([earlier, text]).strip()
        return texts

    def _text(self, row: Values) -> bytes:
        text = as_object(self._rows.columns, row)
        self._bytes_read += len(text)
        return text

    def _send(
        self, events: Events, op: bytes, name: Packed, key: Values, text: bytes, at_ms: int
    ) -> None:
        self._digests[name] = digest_of(text)
        # No event can name one of the rows whose key has a NULL, so they are replaced together.
        if not text or None in key:
            events.add(b"d", key, b"null", at_ms)
            op = op.replace(b"u", b"c")
        for after in text.splitlines():
            events.add(op, key, after, at_ms)
        if _UNAVAILABLE in text and self._rows.lacks_a_value(self._conn, key):
            self._set(doubt=_TOO_LARGE)
