"""A snapshot as Prometheus metrics."""

from collections.abc import Iterator, Mapping, Sequence

import apsw
from prometheus_client.core import Metric

from relay.clock import now_ms
from relay.counters import LATENCY_BUCKETS_S
from relay.features import FEATURES
from relay.figures import Cell, Column, Table
from relay.outbox.row import Reason
from relay.problems import BLOCKED, CODE_NAMES
from relay.status.http import counter, gauge, histogram
from relay.status.model import Snapshot, Standing
from relay.status.verdict import Case, Verdict
from relay.stderr import stderr
from relay.text import printable
from relay.version import __version__

#: How many of many databases have series of their own.
_MOST_LABELLED = 10


def metrics(snapshot: Snapshot, verdict: Verdict, *, are_many: bool) -> Iterator[Metric]:
    """No label holds text of a row: only names of lanes, channels, tables and databases."""
    health, counters = snapshot.health, snapshot.counters
    events, total, counts = counters.events, snapshot.total, verdict.counts
    is_blocked = bool(counts[BLOCKED.name] or health.unserved)
    for name, meaning, event in (
        ("messages_published", "Rows acknowledged and marked.", "published"),
        ("duplicate_messages", "Rows whose id the stream already had.", "duplicates"),
        ("messages_pruned", "Rows removed by retention.", "pruned"),
        *((name, meaning, name) for each in FEATURES for name, meaning in each.events.items()),
        ("broker_connects", "Connections made to the broker.", "connects"),
    ):
        yield counter(name, meaning, events[event])
    yield counter("log_lines_dropped", "Lines that stderr did not take.", stderr.dropped)
    for name, meaning, value in (
        ("pending_messages", "Rows that wait to be published.", total.pending),
        ("dead_messages", "Rows that wait for an operator.", total.dead),
        ("delayed_messages", "Pending rows that are not due yet.", total.delayed),
        ("held_keys", "Keys that wait behind a failing or dead row.", total.held_keys),
        ("oldest_pending_age_seconds", "Of the first due row.", total.oldest_pending_age_s),
        ("broker_connected", "1 while connected.", health.connected_to is not None),
        ("active", "1 on the active relay, 0 on a standby.", health.active),
        ("paused", "1 after `relay pause`.", total.paused),
        ("database_blocked", "1 while it is unusable.", is_blocked),
        ("write_lock_longest_seconds", "Since the start.", counters.longest_write_lock_s),
    ):
        yield gauge(name, meaning, value)
    found = {kind: counts[kind] for kind in sorted(CODE_NAMES)}
    yield gauge("troubles", "As on the status page.", found, "kind")
    latency = counters.latency.merged(LATENCY_BUCKETS_S)
    yield histogram("publish_latency_seconds", "From a row's due time to its ack.", latency)
    yield histogram("write_lock_seconds", "The relay's write transactions.", counters.write_lock)
    failures = {reason: counters.failures[reason] for reason in Reason}
    yield counter("publish_failures", "Failed tries.", failures, "reason")
    frames = {kind: events[f"live_frames_{kind}"] for kind in ("published", "too_large")}
    yield counter("live_frames", "Best-effort frames.", frames, "outcome")
    build = {(__version__, apsw.sqlite_lib_version()): 1}
    yield gauge("build_info", "Versions.", build, "version", "sqlite")
    for table in (table for feature in FEATURES for table in feature.tables):
        yield from _gauges(table, snapshot.figures.get(table, {}))
    if are_many:
        yield from _of_many(snapshot, verdict.cases)


def _gauges(table: Table, rows: Mapping[str, Mapping[str, Cell]]) -> Iterator[Metric]:
    for name in dict.fromkeys(column.gauge for column in table.columns.values() if column.gauge):
        columns = {key: column for key, column in table.columns.items() if column.gauge == name}
        series: dict[tuple[str, ...], float] = {}
        for key, column in columns.items():
            values = {(printable(n),): _number(column, cells.get(key)) for n, cells in rows.items()}
            for row, value in values.items() if table.label else [((), sum(values.values()))]:
                series[*row, *column.labels.values()] = value
        first = next(iter(columns.values()))
        labels = [*filter(None, [table.label]), *first.labels]
        yield gauge(name, first.meaning, series if labels else series[()], *labels)


def _number(column: Column, cell: Cell) -> float:
    if not isinstance(cell, int):
        return 0
    return max(0, now_ms() - cell) / 1000 if column.kind == "age" else cell


def _of_many(snapshot: Snapshot, cases: Sequence[Case]) -> Iterator[Metric]:
    states = {standing: snapshot.standings[standing] for standing in Standing}
    yield gauge("databases", "That match the patterns.", states, "state")
    yield gauge("databases_in_trouble", "As on the status page.", len(cases))
    # Two refused files may have one name, and Prometheus takes no series twice.
    worst = {printable(case.database.name): case for case in cases[:_MOST_LABELLED]}
    found = {(name, str(p.code.name)): 1 for name, case in worst.items() for p in case.problems}
    yield gauge("database_trouble", "Of the worst.", found, "database", "kind")
    totals = {n: c.database.status.total for n, c in worst.items() if not c.database.problem}
    for name, field in (
        ("pending_messages", "pending"),
        ("dead_messages", "dead"),
        ("oldest_pending_age_seconds", "oldest_pending_age_s"),
    ):
        values = {database: getattr(total, field) for database, total in totals.items()}
        yield gauge(f"database_{name}", "Of the worst.", values, "database")
