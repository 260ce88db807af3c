"""A consumer's copy, and the daemon's capture without a broker."""

import asyncio
import base64
import json
import math
from contextlib import closing
from pathlib import Path

import relay.capture
from relay.capture import manage, status
from relay.capture.copier import verify
from relay.capture.jobs import Captures
from relay.capture.registry import Phase
from relay.capture.restores import Seen
from relay.counters import Counters
from relay.pipeline.database import Database
from relay.schema.ddl import quoted
from relay.sources.store import Store
from relay.sqlite.handle import handle
from relay.sqlite.steps import run_steps
from relay.sqlite.transaction import transaction


def spelt(value):
    return json.dumps(value, sort_keys=True)


def apply(copy, event):
    """What a consumer does, if it knows only what the manual says."""
    if event["op"] == "t":
        copy.clear()
        return
    key = [(event["after"] or event["before"])[name] for name in event["source"]["key"]]
    if event["op"] == "d":
        copy.pop(spelt(key), None)
    elif None in key:
        copy.setdefault(spelt(key), []).append(event["after"])
    else:
        copy[spelt(key)] = [event["after"]]


def rows_in(copy):
    return sorted(spelt(row) for group in copy.values() for row in group)


def copy_from(events, table):
    copy = {}
    for event in events:
        if event["source"]["table"] == table:
            apply(copy, event)
    return rows_in(copy)


def _as_sent(kind, value):
    if kind == "text":
        try:
            return value.decode()
        except UnicodeDecodeError:
            kind = "blob"
    if kind == "blob":
        return base64.b64encode(value).decode()
    return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, value)


def rows_of(conn, table, without=()):
    names = [name for (name,) in conn.execute("SELECT name FROM pragma_table_xinfo(?)", (table,))]
    names = [name for name in names if name not in without]
    pairs = ", ".join(
        f"typeof({c}), iif(typeof({c}) = 'text', CAST({c} AS BLOB), {c})"
        for c in map(quoted, names)
    )
    return sorted(
        spelt(dict(zip(names, map(_as_sent, row[::2], row[1::2]), strict=True)))
        for row in conn.execute(f"SELECT {pairs} FROM {quoted(table)}")
    )


def events_in(messages):
    return [json.loads(message.data) for message in messages]


class Relay:
    """Real capture on a real file. `publish` stands for the pipeline, which has its own tests."""

    def __init__(self, conn):
        self.conn = conn
        self.events = []

    def add(self, *tables, **options):
        for table in tables:
            relay.capture.add(self.conn, table, **options)

    def restart(self, table, phase=Phase.BACKFILL):
        with transaction(self.conn) as db:
            manage.restart(db, table, phase)

    def verify(self, table):
        """Returns the kinds of event that it sends."""
        list(run_steps(self.conn, verify(self.conn, table)))
        return self.ops()

    def run(self, work, dead_holds_key=True):
        """Each run starts afresh, as after a crash."""
        store = Store(Path(self.conn.filename))
        store.prepare(serving=True)
        with closing(Database(store.open, [store.db], Counters())) as database:
            return asyncio.run(work(Captures(database, dead_holds_key, Seen()), database))

    def fill_outbox(self, **options):
        return self.run(lambda feature, _: feature.more_once(), **options)

    def publish(self, limit=-1):
        pending = "SELECT id, body FROM relay_outbox WHERE status = 'pending' ORDER BY id LIMIT ?"
        found = self.conn.execute(pending, (limit,)).fetchall()
        self.events += [json.loads(body) for _, body in found]
        mark = "UPDATE relay_outbox SET status = 'published' WHERE id = ?"
        with transaction(self.conn):
            self.conn.executemany(mark, [(id_,) for id_, _ in found])

    def drain(self):
        """Returns the events that it published."""

        async def work(feature, _):
            self.publish()
            while await feature.more_once():
                self.publish()

        before = len(self.events)
        self.run(work)
        return self.events[before:]

    def ops(self):
        return "".join(event["op"] for event in self.drain())

    def state(self, table):
        return status.TableState(self.conn, manage.require(handle(self.conn), table))

    def problems(self, table):
        return self.state(table).problems

    def assert_copied(self, table, without=()):
        self.drain()
        assert copy_from(self.events, table) == rows_of(self.conn, table, without)
