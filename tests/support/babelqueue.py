"""BabelQueue's outbox table, as a store for its Python package."""

from babelqueue.outbox import OutboxRecord

import relay

TABLE = """
CREATE TABLE IF NOT EXISTS babelqueue_outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT, queue TEXT NOT NULL, body TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'published')),
    attempts INTEGER NOT NULL DEFAULT 0, last_error TEXT,
    created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP, published_at TEXT, failed_at TEXT);
CREATE INDEX IF NOT EXISTS babelqueue_outbox_status ON babelqueue_outbox (status, id);
"""


class Store:
    def __init__(self, conn):
        self.conn = conn
        conn.execute(TABLE)

    def save(self, encoded, queue):
        sql = "INSERT INTO babelqueue_outbox (body, queue) VALUES (?, ?)"
        self.conn.execute(sql, (encoded, queue))
        return str(self.conn.last_insert_rowid())

    def fetch_unpublished(self, limit):
        sql = """SELECT id, body, queue, attempts FROM babelqueue_outbox
                 WHERE status = 'pending' ORDER BY id LIMIT ?"""
        return [OutboxRecord(str(id_), *rest) for id_, *rest in self.conn.execute(sql, (limit,))]

    def mark_published(self, ids):
        sql = """UPDATE babelqueue_outbox SET status = 'published', published_at = datetime()
                 WHERE id = ?"""
        with relay.transaction(self.conn):
            self.conn.executemany(sql, [(id_,) for id_ in ids])

    def mark_failed(self, id, error):
        raise AssertionError(f"row {id} failed: {error}")
