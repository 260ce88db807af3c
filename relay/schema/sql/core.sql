-- The relay's tables, format 2. Safe to run again, and to paste into an application's migrations.
-- The application's own SQLite parses all of this, so it uses nothing newer than SQLite 3.37.

CREATE TABLE IF NOT EXISTS relay_meta (
    -- The key is named for the format, so that one format's SQL fails at once on another's file.
    format_2       INTEGER PRIMARY KEY CHECK (format_2 = 1),
    format_version INTEGER NOT NULL,
    -- Raised by every operator's change: the daemon then forgets what it remembers and reads again.
    epoch          INTEGER NOT NULL DEFAULT 0,
    paused         INTEGER NOT NULL DEFAULT 0,
    -- No row that is newer was sent by an earlier release.
    migrated_at_ms INTEGER NOT NULL DEFAULT 0
);

INSERT OR IGNORE INTO relay_meta (format_2, format_version) VALUES (1, 2);

-- No subject, header or size is checked here: a bad message must not roll back the business change
-- that it announces. The daemon marks such a row dead and says why.
CREATE TABLE IF NOT EXISTS relay_outbox (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    status          TEXT NOT NULL ON CONFLICT REPLACE DEFAULT 'pending'
                    CHECK (status = 'pending' OR status = 'published'
                           OR status = 'dead' OR status = 'discarded'),
    attempts        INTEGER NOT NULL ON CONFLICT REPLACE DEFAULT 0,
    refusals        INTEGER NOT NULL ON CONFLICT REPLACE DEFAULT 0,
    error_code      TEXT,
    last_error      TEXT,
    retry_at_ms     INTEGER,
    created_at_ms   INTEGER NOT NULL ON CONFLICT REPLACE
                    DEFAULT (CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)),
    published_at_ms INTEGER,
    failed_at_ms    INTEGER,
    stream          TEXT,
    stream_seq      INTEGER,
    -- The broker acknowledges a batch as a whole, with the sequence at which it ended.
    batch_seq       INTEGER,
    -- The delivery that this row resends. Only such a row may use a subject under "_relay".
    resend_of       INTEGER,
    -- Whether the broker had its id already. NULL where the broker does not say.
    duplicate       INTEGER,
    -- What was sent before its message id. A pending row has one only if it is being resent.
    identity        TEXT,
    -- It shrinks as the row is marked. SQLite writes all of a row whose size changes.
    padding         BLOB DEFAULT (zeroblob(56)),
    -- Another key, whose earlier rows go first unless they are dead or have no stream.
    waits_for       TEXT,
    -- It equals digits 15 to 22 of `message_id` if the id was made for this row, and so is unique.
    id_stamp        TEXT DEFAULT (printf('%08x',
                        round((julianday('now') - 2440587.5) * 86400000) & 0xFFFFFFFF)),
    -- The producer's columns come last, so that reading a row's state never walks a large body.
    deliver_at_ms   INTEGER,
    message_id      TEXT NOT NULL ON CONFLICT REPLACE
                    DEFAULT (lower(printf('%014x%08x%010x', random() & 0xFFFFFFFFFFFFFF,
                        round((julianday('now') - 2440587.5) * 86400000) & 0xFFFFFFFF,
                        random() & 0xFFFFFFFFFF))),
    subject         TEXT,
    key             TEXT,
    headers         TEXT,
    body            BLOB
);

CREATE INDEX IF NOT EXISTS relay_outbox_pending ON relay_outbox (id) WHERE status = 'pending';

CREATE INDEX IF NOT EXISTS relay_outbox_dead ON relay_outbox (id) WHERE status = 'dead';

-- Only a delayed row has an entry in these two.
CREATE INDEX IF NOT EXISTS relay_outbox_delayed ON relay_outbox (deliver_at_ms)
WHERE deliver_at_ms > created_at_ms AND deliver_at_ms < 1e18 AND status = 'pending';

CREATE INDEX IF NOT EXISTS relay_outbox_delayed_id ON relay_outbox (message_id)
WHERE deliver_at_ms > created_at_ms AND deliver_at_ms < 1e18 AND status = 'pending';

-- How a database that has been served among many sends its messages: the last row says.
CREATE TABLE IF NOT EXISTS relay_identities (
    number           INTEGER PRIMARY KEY,
    -- As it is sent before each message id. Empty with a relay of its own.
    prefix           TEXT NOT NULL,
    name             TEXT,
    subject_template TEXT,
    -- Its inode and time of birth, which a rename keeps and a copy does not.
    file             TEXT,
    -- When the file was restored. A row that was due by then goes with an earlier identity.
    restored_at_ms   INTEGER
);

-- This database's checkpoint in each stream: what the stream must still have, unless it has lost it.
CREATE TABLE IF NOT EXISTS relay_streams (
    name           TEXT PRIMARY KEY,
    -- The broker's own text for the stream's creation time, and whether its version never shifts it.
    created        TEXT,
    keeps_created  INTEGER NOT NULL DEFAULT 0,
    -- The last message that it acknowledged, with its id as it was sent.
    last_seq       INTEGER NOT NULL DEFAULT 0,
    message_id     BLOB,
    acked_at_ms    INTEGER NOT NULL DEFAULT 0,
    -- No row that is still pending is stored at or below this sequence.
    marked_seq     INTEGER NOT NULL DEFAULT 0,
    -- The highest sequence of a row that has been pruned, and so can never be sent again.
    pruned_seq     INTEGER NOT NULL DEFAULT 0,
    -- How many missing messages have been looked into.
    holes          INTEGER NOT NULL DEFAULT 0,
    -- A loss that waits for "relay reconcile".
    loss           TEXT,
    survived_seq   INTEGER,
    noticed_at_ms  INTEGER,
    -- The last rollback that the relay repaired. A mapped table waits for the copies of its rows.
    repaired_at_ms INTEGER,
    first_copy_id  INTEGER,
    last_copy_id   INTEGER
) WITHOUT ROWID;
