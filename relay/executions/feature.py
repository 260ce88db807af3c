"""Executions, as the daemon knows them."""

import math
from typing import ClassVar

import apsw

from relay.executions import retention, status, timers
from relay.executions.rows import PART
from relay.outbox.control import is_paused
from relay.outbox.row import Row
from relay.pipeline.feature import (
    LACKED,
    Context,
    FastPathHook,
    Feature,
    Memory,
    OpenFeature,
    Probe,
)
from relay.sqlite.handle import handle

_HAS_ROWS = "SELECT EXISTS (SELECT 1 FROM relay_executions)"
_NEWEST_FRAME = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'relay_frames'"


class ExecutionsFeature(Feature):
    part = PART
    tables = (status.FAILED, status.LANES)
    events: ClassVar = {"executions_pruned": "Executions removed by retention."}
    read = staticmethod(status.read)

    def due_ms(self, probe: Probe) -> float:
        conn, memory, newest = probe.conn, probe.memory, newest_position(probe.conn)
        if position(conn, memory) != newest and is_paused(conn):
            memory["live_position"] = newest
        live_ms = math.inf if memory["live_position"] == newest else probe.when_connected()
        if not conn.execute(_HAS_ROWS).get:
            return live_ms
        timer_ms = timers.next_sweep_ms(handle(conn), probe.now_ms)
        prune_ms = probe.retention.due_ms(probe, retention.prune, "executions_pruned", lambda: True)
        return min(live_ms, prune_ms, timer_ms)

    def fast_path(self, probe: Probe, rows: list[Row]) -> list[FastPathHook]:
        return []

    def open(self, context: Context) -> list[OpenFeature]:
        from relay.executions.jobs import Executions

        return [Executions(context)]


def newest_position(conn: apsw.Connection) -> int:
    return int(handle(conn).execute(_NEWEST_FRAME)[0][0])


def position(conn: apsw.Connection, memory: Memory) -> int:
    """Up to which frames have been sent. Those from before this relay was active are not live."""
    if "live_position" not in memory:
        memory["live_position"] = 0 if PART in memory.get(LACKED, ()) else newest_position(conn)
    return int(memory["live_position"])
