"""Change capture, as the daemon knows it."""

import math
from typing import ClassVar

import apsw
from msgspec.structs import replace

from relay.capture import groups, registry, status
from relay.capture.copier import Copier, check_due_ms
from relay.capture.registry import Phase
from relay.capture.restores import Seen
from relay.outbox.view import IN_IDS, id_list
from relay.pipeline.feature import Context, Feature, OpenFeature, Probe
from relay.sqlite.handle import handle


class CaptureFeature(Feature):
    part = "capture"
    holds: ClassVar = {"relay_outbox": groups.IS_HELD}
    tables = (status.CAPTURES,)
    read = staticmethod(status.read)
    summary = staticmethod(status.summary)

    @staticmethod
    def on_lost(conn: apsw.Connection, ids: list[int]) -> None:
        sql = f"SELECT 1 FROM main.relay_outbox WHERE id {IN_IDS} AND subject = :subject LIMIT 1"
        for capture in registry.everything(db := handle(conn)):
            if conn.execute(sql, {**id_list(ids), "subject": capture.subject}).get:
                registry.save(db, replace(capture, doubt="the broker lost an event"))

    def due_ms(self, probe: Probe) -> float:
        seen, broker = Seen.of(probe.name, probe.memory, probe.conn), probe.broker
        if sum(map(seen.went_back, registry.everything(handle(probe.conn)))):
            return probe.now_ms
        must_look = seen.is_due or registry.stored_ids(handle(probe.conn), "is_new")
        is_unchecked = must_look and not (broker and broker.publishing.core)
        check_ms = probe.when_connected() if is_unchecked else math.inf
        return min(check_ms, max(probe.now_ms, due_ms(probe.conn)))

    def open(self, context: Context) -> list[OpenFeature]:
        from relay.capture.jobs import Captures

        seen = Seen.of(context.name, context.memory, context.database.conn)
        return [Captures(context.database, context.policy.dead_holds_key, seen)]


def due_ms(conn: apsw.Connection) -> float:
    """When there is a repair to make, a step to take or events to settle. It only reads."""
    copier, soonest_ms = Copier(), math.inf
    for capture, found in filter(None, (copier.inspect(conn, id_) for id_ in copier.ids(conn))):
        if found.needs_repair:
            return 0
        if found.rows and capture.error:
            if not copier.next_step(conn, found.rows, capture, capture, True).is_empty:
                return 0
        elif found.rows:
            if capture.phase is not Phase.LIVE or found.rows.notes(conn, 1):
                return 0
            soonest_ms = min(soonest_ms, check_due_ms(capture, copier.version))
    return 0 if groups.finished(conn) else soonest_ms
