-- The relay's tables, format 1. Safe to run again, and to paste into an application's migrations.
-- The application's own SQLite parses all of this, so it uses nothing newer than SQLite 3.37.

CREATE TABLE IF NOT EXISTS relay_meta (
    id             INTEGER PRIMARY KEY CHECK (id = 1),
    format_version INTEGER NOT NULL,
    -- Raised by every operator's change: the daemon then forgets what it remembers and reads again.
    epoch          INTEGER NOT NULL DEFAULT 0,
    paused         INTEGER NOT NULL DEFAULT 0
);

INSERT OR IGNORE INTO relay_meta (id, format_version) VALUES (1, 1);

-- No subject, header or size is checked here: a bad message must not roll back the business change
-- that it announces. The daemon marks such a row dead and says why.
CREATE TABLE IF NOT EXISTS relay_outbox (
    id              INTEGER PRIMARY KEY AUTOINCREMENT,
    status          TEXT NOT NULL ON CONFLICT REPLACE DEFAULT 'pending'
                    CHECK (status = 'pending' OR status = 'published'
                           OR status = 'dead' OR status = 'discarded'),
    attempts        INTEGER NOT NULL ON CONFLICT REPLACE DEFAULT 0,
    refusals        INTEGER NOT NULL ON CONFLICT REPLACE DEFAULT 0,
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
    -- The producer's columns come last, so that reading a row's state never walks a large body.
    deliver_at_ms   INTEGER,
    message_id      TEXT NOT NULL ON CONFLICT REPLACE DEFAULT (lower(hex(randomblob(16)))),
    subject         TEXT,
    key             TEXT,
    headers         TEXT,
    body            BLOB
);

CREATE INDEX IF NOT EXISTS relay_outbox_pending ON relay_outbox (id) WHERE status = 'pending';

CREATE INDEX IF NOT EXISTS relay_outbox_dead ON relay_outbox (id) WHERE status = 'dead';

-- What the daemon last knew of each stream, to notice one that is made again or rolled back.
CREATE TABLE IF NOT EXISTS relay_streams (
    name     TEXT PRIMARY KEY,
    created  TEXT,
    last_seq INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;

-- Each such loss, until "relay reconcile" has dealt with it.
CREATE TABLE IF NOT EXISTS relay_stream_losses (
    id            INTEGER PRIMARY KEY,
    stream        TEXT NOT NULL,
    kind          TEXT NOT NULL,
    survived_seq  INTEGER NOT NULL,
    noticed_at_ms INTEGER NOT NULL
);

-- Tables of the application's own design that the relay serves, as it was last told of them.
CREATE TABLE IF NOT EXISTS relay_sources (
    id       INTEGER PRIMARY KEY,
    name     TEXT NOT NULL UNIQUE,
    mapping  TEXT NOT NULL,
    database BLOB NOT NULL,
    served   INTEGER NOT NULL DEFAULT 1,
    -- A row's digest is made from the salt and from these columns, a JSON array.
    salt     TEXT NOT NULL,
    digested TEXT NOT NULL,
    -- For a table that is not marked: each row up to this id is finished, or saved below.
    cursor   INTEGER NOT NULL
);

-- What such a table has no column for. A note is "gone" once its id is free for another row.
CREATE TABLE IF NOT EXISTS relay_source_rows (
    source          INTEGER NOT NULL,
    id              INTEGER NOT NULL,
    digest          TEXT NOT NULL,
    -- How many earlier rows have had this id. It is part of a derived message id.
    generation      INTEGER NOT NULL DEFAULT 0,
    status          TEXT NOT NULL,
    attempts        INTEGER NOT NULL DEFAULT 0,
    refusals        INTEGER NOT NULL DEFAULT 0,
    last_error      TEXT,
    retry_at_ms     INTEGER,
    failed_at_ms    INTEGER,
    published_at_ms INTEGER,
    stream          TEXT,
    stream_seq      INTEGER,
    batch_seq       INTEGER,
    -- Whether the rest holds a copy of the message, so that the application may delete its row.
    saved           INTEGER NOT NULL DEFAULT 0,
    created_at_ms   INTEGER,
    deliver_at_ms   INTEGER,
    message_id      TEXT,
    subject         TEXT,
    key             TEXT,
    headers         TEXT,
    body            BLOB,
    PRIMARY KEY (source, id)
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS relay_source_rows_pending ON relay_source_rows (source, id)
WHERE status = 'pending';

CREATE INDEX IF NOT EXISTS relay_source_rows_dead ON relay_source_rows (source, id)
WHERE status = 'dead';
