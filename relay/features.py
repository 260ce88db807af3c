"""The one list of the features. The daemon and the status know of them only through it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import apsw

from relay.capture.feature import CaptureFeature
from relay.channels.feature import ChannelsFeature, SharedChannelsFeature
from relay.executions.feature import ExecutionsFeature
from relay.pipeline.feature import Feature
from relay.pipeline.retention import Pruning
from relay.recovery.feature import RecoveryFeature
from relay.schema.schema import parts_of
from relay.sqlite.handle import Connection

FEATURES = (
    RecoveryFeature,
    ExecutionsFeature,
    SharedChannelsFeature,
    ChannelsFeature,
    CaptureFeature,
    Pruning,
)


def in_use(parts: frozenset[str], features: Iterable[Feature]) -> list[Feature]:
    """Those whose part of the schema a database has."""
    return [each for each in features if each.part is None or each.part in parts]


def _used_by(conn: Connection) -> list[Feature]:
    return in_use(parts_of(conn), (make() for make in FEATURES))


def on_lost(conn: apsw.Connection, ids: list[int]) -> None:
    for feature in _used_by(conn):
        feature.on_lost(conn, ids)


def holds(conn: Connection) -> Mapping[str, str]:
    """By table, an SQL condition on the rows that retention must keep in this database."""
    return holds_of(_used_by(conn))


def holds_of(features: Iterable[Feature]) -> Mapping[str, str]:
    conditions = defaultdict(list)
    for feature in features:
        for table, condition in feature.holds.items():
            conditions[table].append(f"({condition})")
    return {table: " OR ".join(each) for table, each in conditions.items()}
