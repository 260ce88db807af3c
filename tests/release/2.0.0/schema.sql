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

SAVEPOINT relay_schema;

-- This takes the write lock, which a transaction that has read could not wait for.
DELETE FROM relay_meta WHERE 0;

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

-- Change capture. "relay capture add" gives each table its triggers, and a table for their notes.
CREATE TABLE IF NOT EXISTS relay_captures (
    id               INTEGER PRIMARY KEY,
    -- A JSON object: the table, its subject, and its columns.
    definition       TEXT NOT NULL,
    name             TEXT NOT NULL COLLATE NOCASE,
    -- Random. Its events' message ids start with it.
    salt             TEXT NOT NULL,
    -- Raised by every write, so that work which another has overtaken is dropped.
    revision         INTEGER NOT NULL DEFAULT 1,
    phase            TEXT NOT NULL,
    -- The last key that a backfill or a check has read, as in relay_capture_digests.
    position         BLOB,
    backfilled       INTEGER NOT NULL,
    backfill_total   INTEGER,
    -- Why a row may have no digest: 'new', 'unsent' or 'sent'.
    undigested       TEXT NOT NULL,
    -- For a capture of format 1, the table's CREATE statement when the file was migrated.
    inherited_sql    TEXT,
    -- Until the stream has been asked for events that were sent under another salt.
    is_new           INTEGER NOT NULL DEFAULT 1,
    -- The time and PRAGMA schema_version at which a check began: this one, and the last that ended.
    check_began_ms   INTEGER NOT NULL DEFAULT 0,
    check_version    INTEGER,
    checked_at_ms    INTEGER,
    checked_version  INTEGER,
    differences      INTEGER NOT NULL DEFAULT 0,
    unexplained      INTEGER NOT NULL DEFAULT 0,
    migrated_at_ms   INTEGER,
    migration_events INTEGER NOT NULL DEFAULT 0,
    doubt            TEXT,
    error            TEXT
);

-- A hash of each row as it was last sent. The key is one integer, or else a MessagePack array.
CREATE TABLE IF NOT EXISTS relay_capture_digests (
    capture INTEGER NOT NULL,
    key     BLOB NOT NULL,
    digest  INTEGER NOT NULL,
    PRIMARY KEY (capture, key)
) WITHOUT ROWID;

-- Each range of outbox rows that capture has written, until none of them is pending or dead.
CREATE TABLE IF NOT EXISTS relay_capture_groups (
    last_id  INTEGER NOT NULL,
    -- Their message ids start with it.
    token    TEXT NOT NULL,
    first_id INTEGER NOT NULL,
    subject  TEXT NOT NULL,
    -- What each of them counts for in the window of a backfill or a check, and 0 for a live change.
    weight   INTEGER NOT NULL,
    PRIMARY KEY (last_id, token)
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS relay_capture_groups_subject ON relay_capture_groups (subject, weight);

-- Channels: the downstream services whose deliveries are tracked. "relay channel add" writes them.
CREATE TABLE IF NOT EXISTS relay_channels (
    name         TEXT PRIMARY KEY,
    stream       TEXT NOT NULL,
    -- A JSON array of subject patterns.
    patterns     TEXT NOT NULL,
    max_deliver  INTEGER NOT NULL,
    ack_wait_ms  INTEGER NOT NULL,
    resends      INTEGER NOT NULL,
    -- The name of this database, or of its --databases, among those that share the consumer.
    member       TEXT NOT NULL,
    -- Tells the consumer from a later one of the same name.
    consumer     TEXT NOT NULL,
    -- Tracking began at this sequence, at this time.
    first_seq    INTEGER NOT NULL,
    began_at_ms  INTEGER NOT NULL,
    -- Up to here it may get messages that have no delivery. One that fails is given one.
    backlog_seq  INTEGER NOT NULL DEFAULT 0,
    -- Published rows from this id on may lack their deliveries, which the daemon then adds.
    untracked_id INTEGER
) WITHOUT ROWID;

-- For each stream with channels, this database's place in the stream of the broker's events.
CREATE TABLE IF NOT EXISTS relay_channel_cursors (
    stream         TEXT PRIMARY KEY,
    events_created TEXT NOT NULL,
    -- Every event up to here has been applied.
    events_seq     INTEGER NOT NULL,
    -- No event up to here is about a row that is still to be marked.
    idle_seq       INTEGER NOT NULL DEFAULT 0,
    -- The failures in a backlog have their deliveries up to this event.
    adopted_seq    INTEGER NOT NULL DEFAULT 0,
    -- When the deliveries' sequences were last known to hold, and in which run of the broker.
    checked_ms     INTEGER NOT NULL DEFAULT 0,
    broker_run     TEXT
) WITHOUT ROWID;

-- The ledger: one row for each published message and each channel that it matches.
CREATE TABLE IF NOT EXISTS relay_deliveries (
    id            INTEGER PRIMARY KEY AUTOINCREMENT,
    outbox_id     INTEGER NOT NULL,
    message_id    TEXT NOT NULL,
    channel       TEXT NOT NULL,
    pattern       TEXT NOT NULL,
    -- created, acked, error or closed.
    status        TEXT NOT NULL DEFAULT 'created',
    retry_times   INTEGER NOT NULL DEFAULT 0,
    reason        TEXT,
    execution_id  TEXT,
    stream_seq    INTEGER,
    -- The outbox row of its latest resend, and where that landed.
    resend_id     INTEGER,
    resend_seq    INTEGER,
    event_at_ms   INTEGER,
    created_at_ms INTEGER NOT NULL,
    updated_at_ms INTEGER NOT NULL,
    -- When the broker took its latest copy, if that is not created_at_ms.
    resent_at_ms  INTEGER,
    -- A sequence can be given out twice. An event is about this message only if it comes after that
    -- one in the stream of events, and no later than that time by the broker's clock.
    after_event   INTEGER NOT NULL DEFAULT 0,
    until_ms      INTEGER
);

CREATE UNIQUE INDEX IF NOT EXISTS relay_deliveries_row ON relay_deliveries (outbox_id, channel);

CREATE INDEX IF NOT EXISTS relay_deliveries_open ON relay_deliveries (status, channel, stream_seq)
    WHERE status = 'created' OR status = 'error' OR status = 'closed';

CREATE INDEX IF NOT EXISTS relay_deliveries_resent ON relay_deliveries (status, channel, resend_seq)
    WHERE resend_id IS NOT NULL AND status <> 'acked';

CREATE INDEX IF NOT EXISTS relay_deliveries_execution ON relay_deliveries (execution_id)
    WHERE execution_id IS NOT NULL;

CREATE TRIGGER IF NOT EXISTS relay_deliveries_prune AFTER DELETE ON relay_outbox
BEGIN
    DELETE FROM relay_deliveries WHERE outbox_id = OLD.id;
END;

-- Executions: units of work. Change these tables through relay.executions, which announces each
-- change in the outbox.
CREATE TABLE IF NOT EXISTS relay_executions (
    seq             INTEGER PRIMARY KEY,
    id              TEXT NOT NULL,
    namespace       TEXT NOT NULL,
    lane            TEXT NOT NULL,
    state           TEXT NOT NULL DEFAULT 'waiting',
    attempt         INTEGER NOT NULL DEFAULT 0,
    priority        INTEGER NOT NULL,
    -- Its capabilities in order, each followed by a space, for the index that a claim walks.
    needs           TEXT NOT NULL CHECK (needs = '' OR needs GLOB '* '),
    -- When a waiting one is due, a running one's lease lapses, or a suspended one times out.
    timer_at_ms     INTEGER,
    -- Where that timer is a duration, when it began. One in the future shows a clock set back.
    timer_set_at_ms INTEGER,
    deadline_at_ms  INTEGER,
    lease_epoch     INTEGER NOT NULL DEFAULT 0,
    -- The latest lease that was taken away, rather than given up by its holder.
    revoked_epoch   INTEGER NOT NULL DEFAULT 0,
    -- Random, because a rollback or a restore hands out the same epoch again.
    lease_id        TEXT,
    worker          TEXT,
    -- Those with one key form a queue, in which all but the first are blocked.
    concurrency_key TEXT,
    place           INTEGER,
    blocked         INTEGER NOT NULL DEFAULT 0,
    -- A worker renews it until its handler has returned, which may be after the attempt has ended.
    -- Until then, the first in the key's queue is blocked too.
    held_until_ms   INTEGER,
    debounce_key    TEXT,
    events          TEXT NOT NULL DEFAULT 'all'
                    CHECK (events = 'all' OR events = 'completion' OR events = 'none'),
    retries         INTEGER NOT NULL,
    retries_used    INTEGER NOT NULL DEFAULT 0,
    retry_first_ms  INTEGER NOT NULL,
    retry_cap_ms    INTEGER NOT NULL,
    -- Where it waits or last waited, and the signal that ended the wait: none after a timeout.
    waitpoint       TEXT,
    resumed_by      TEXT,
    -- The latest attempt with frames in the outbox, which the event that ends it must follow.
    frames_attempt  INTEGER,
    created_at_ms   INTEGER NOT NULL,
    updated_at_ms   INTEGER NOT NULL,
    started_at_ms   INTEGER,
    finished_at_ms  INTEGER,
    percent         REAL CHECK (percent BETWEEN 0 AND 100),
    message         TEXT,
    last_failure    TEXT,
    tags            TEXT NOT NULL,
    CHECK (id || namespace || lane NOT GLOB '*[ .*>]*' AND min(id, namespace, lane) <> ''),
    CHECK (iif(finished_at_ms IS NULL,
        state = 'waiting' OR state = 'suspended' OR state = 'running' AND timer_at_ms IS NOT NULL,
        (state = 'completed' OR state = 'failed' OR state = 'cancelled' OR state = 'expired')
        AND timer_at_ms IS NULL)),
    CHECK (iif(concurrency_key IS NULL, blocked = 0, place IS NOT NULL)),
    CHECK (min(attempt, lease_epoch, retries_used, retry_first_ms, retry_cap_ms) >= 0
        AND max(attempt, lease_epoch, retries_used, retry_first_ms, retry_cap_ms) < 1e15)
) STRICT;

CREATE UNIQUE INDEX IF NOT EXISTS relay_executions_id ON relay_executions (id);

CREATE INDEX IF NOT EXISTS relay_executions_ready
    ON relay_executions (lane, needs, priority DESC, seq, deadline_at_ms)
    WHERE state = 'waiting' AND timer_at_ms IS NULL AND blocked = 0;

CREATE INDEX IF NOT EXISTS relay_executions_delayed ON relay_executions (lane, timer_at_ms)
    WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND blocked = 0;

CREATE INDEX IF NOT EXISTS relay_executions_timed ON relay_executions (timer_at_ms)
    WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL;

CREATE INDEX IF NOT EXISTS relay_executions_timer_set ON relay_executions (timer_set_at_ms)
    WHERE timer_set_at_ms IS NOT NULL;

CREATE INDEX IF NOT EXISTS relay_executions_deadline ON relay_executions (deadline_at_ms)
    WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL;

CREATE INDEX IF NOT EXISTS relay_executions_finished ON relay_executions (finished_at_ms)
    WHERE finished_at_ms IS NOT NULL;

CREATE INDEX IF NOT EXISTS relay_executions_queued ON relay_executions (concurrency_key, place)
    WHERE concurrency_key IS NOT NULL AND finished_at_ms IS NULL;

CREATE INDEX IF NOT EXISTS relay_executions_held ON relay_executions (held_until_ms)
    WHERE held_until_ms IS NOT NULL AND state <> 'running';

CREATE INDEX IF NOT EXISTS relay_executions_debounced ON relay_executions (lane, debounce_key)
    WHERE debounce_key IS NOT NULL AND started_at_ms IS NULL AND finished_at_ms IS NULL;

-- What an execution carries. It is apart, so that a renewal never rewrites a large payload.
CREATE TABLE IF NOT EXISTS relay_execution_data (
    seq       INTEGER PRIMARY KEY,
    execution INTEGER NOT NULL,
    kind      TEXT NOT NULL CHECK (kind = 'payload' OR kind = 'result' OR kind = 'traceback'
                                   OR kind = 'step' OR kind = 'signal'),
    -- A step's name, or a signal's id.
    name      TEXT NOT NULL DEFAULT '',
    attempt   INTEGER,
    at_ms     INTEGER,
    -- A step's function is a plain one that returned an awaitable, which only a call would show.
    awaited   INTEGER,
    -- These three are a signal's. It is used once it has ended a wait, and retired by a replay.
    waitpoint TEXT,
    source    TEXT,
    state     TEXT CHECK (state = 'kept' OR state = 'used' OR state = 'retired'),
    body      BLOB NOT NULL
) STRICT;

CREATE UNIQUE INDEX IF NOT EXISTS relay_execution_data_name
    ON relay_execution_data (execution, kind, name);

CREATE INDEX IF NOT EXISTS relay_execution_data_kept
    ON relay_execution_data (execution, waitpoint) WHERE state = 'kept';

-- Every lane that has been used, with its count in each state, so that counting scans nothing.
CREATE TABLE IF NOT EXISTS relay_lanes (
    lane             TEXT NOT NULL PRIMARY KEY,
    paused           INTEGER NOT NULL DEFAULT 0,
    -- When a worker last started an execution, plus the period of that worker's rate.
    served_until_ms  INTEGER NOT NULL DEFAULT 0,
    waiting          INTEGER NOT NULL DEFAULT 0,
    running          INTEGER NOT NULL DEFAULT 0,
    suspended        INTEGER NOT NULL DEFAULT 0,
    completed        INTEGER NOT NULL DEFAULT 0,
    failed           INTEGER NOT NULL DEFAULT 0,
    expired          INTEGER NOT NULL DEFAULT 0,
    cancelled        INTEGER NOT NULL DEFAULT 0
) STRICT, WITHOUT ROWID;

-- For each schedule of a worker, the times whose ticks have been made into executions.
CREATE TABLE IF NOT EXISTS relay_schedules (
    lane       TEXT NOT NULL,
    name       TEXT NOT NULL,
    -- Its time zone and cron expression.
    expression TEXT NOT NULL,
    -- No tick is missing after the first, and up to the second.
    since_ms   INTEGER NOT NULL,
    reached_ms INTEGER NOT NULL,
    -- A JSON list of such pairs that lie ahead, because the clock has been set back.
    ahead      TEXT NOT NULL DEFAULT '[]',
    PRIMARY KEY (lane, name, expression)
) STRICT, WITHOUT ROWID;

-- Which outbox rows are events. An operator's copy of one has its key and subject, but no row here.
CREATE TABLE IF NOT EXISTS relay_execution_events (
    outbox_id    INTEGER PRIMARY KEY,
    -- Null for the newest event that has left the outbox. A reader behind it has missed one.
    execution_id TEXT,
    namespace    TEXT NOT NULL,
    lane         TEXT NOT NULL
) STRICT;

CREATE INDEX IF NOT EXISTS relay_execution_events_execution
    ON relay_execution_events (execution_id);

CREATE TABLE IF NOT EXISTS relay_frames (
    -- The daemon's cursor. With AUTOINCREMENT no trimming can bring a position back.
    position            INTEGER PRIMARY KEY AUTOINCREMENT,
    execution           INTEGER NOT NULL,
    attempt             INTEGER NOT NULL,
    ms                  INTEGER NOT NULL,
    seq                 INTEGER NOT NULL,
    mode                TEXT NOT NULL
                        CHECK (mode = 'durable' OR mode = 'summary' OR mode = 'best_effort'),
    -- The attempt's totals with this frame, so that an append reads only the one before it. Of the
    -- best-effort frames that were `appended`, those above `trimmed` remain.
    permanent           INTEGER NOT NULL,
    appended            INTEGER NOT NULL,
    trimmed             INTEGER NOT NULL,
    appended_at_ms      INTEGER,
    frames_per_second   REAL NOT NULL,
    summary_version     INTEGER NOT NULL,
    summary_first_at_ms INTEGER,
    fields              TEXT,
    payload             BLOB NOT NULL,
    -- Only the attempt's latest summary frame has it.
    document            TEXT
) STRICT;

CREATE UNIQUE INDEX IF NOT EXISTS relay_frames_id ON relay_frames (execution, attempt, ms, seq);

CREATE INDEX IF NOT EXISTS relay_frames_best_effort ON relay_frames (execution, attempt, appended)
    WHERE mode = 'best_effort';

CREATE INDEX IF NOT EXISTS relay_frames_summary ON relay_frames (execution, attempt)
    WHERE document IS NOT NULL;

CREATE TRIGGER IF NOT EXISTS relay_executions_added AFTER INSERT ON relay_executions
BEGIN
    INSERT INTO relay_lanes (lane) VALUES (new.lane) ON CONFLICT DO NOTHING;
    UPDATE relay_lanes SET
        waiting = waiting + (new.state = 'waiting'), running = running + (new.state = 'running'),
        suspended = suspended + (new.state = 'suspended'), failed = failed + (new.state = 'failed'),
        completed = completed + (new.state = 'completed'),
        cancelled = cancelled + (new.state = 'cancelled'),
        expired = expired + (new.state = 'expired')
    WHERE lane = new.lane;
END;

CREATE TRIGGER IF NOT EXISTS relay_executions_moved AFTER UPDATE OF lane, state ON relay_executions
BEGIN
    UPDATE relay_lanes SET
        waiting = waiting - (old.state = 'waiting'), running = running - (old.state = 'running'),
        suspended = suspended - (old.state = 'suspended'), failed = failed - (old.state = 'failed'),
        completed = completed - (old.state = 'completed'),
        cancelled = cancelled - (old.state = 'cancelled'),
        expired = expired - (old.state = 'expired')
    WHERE lane = old.lane;
    INSERT INTO relay_lanes (lane) SELECT new.lane WHERE new.lane <> old.lane ON CONFLICT DO NOTHING;
    UPDATE relay_lanes SET
        waiting = waiting + (new.state = 'waiting'), running = running + (new.state = 'running'),
        suspended = suspended + (new.state = 'suspended'), failed = failed + (new.state = 'failed'),
        completed = completed + (new.state = 'completed'),
        cancelled = cancelled + (new.state = 'cancelled'),
        expired = expired + (new.state = 'expired')
    WHERE lane = new.lane;
END;

CREATE TRIGGER IF NOT EXISTS relay_executions_key_passed
AFTER UPDATE OF state, held_until_ms ON relay_executions
WHEN new.concurrency_key IS NOT NULL AND new.state <> 'running'
BEGIN
    UPDATE relay_executions SET
        blocked = EXISTS (
            SELECT 1 FROM relay_executions WHERE held_until_ms > 0 AND state <> 'running'
            AND +concurrency_key = new.concurrency_key
        ),
        updated_at_ms = iif(blocked, max(updated_at_ms, new.updated_at_ms), updated_at_ms)
    WHERE state = 'waiting' AND seq = (
        SELECT seq FROM relay_executions
        WHERE concurrency_key = new.concurrency_key AND finished_at_ms IS NULL ORDER BY place LIMIT 1
    );
END;

CREATE TRIGGER IF NOT EXISTS relay_executions_removed AFTER DELETE ON relay_executions
BEGIN
    UPDATE relay_lanes SET
        waiting = waiting - (old.state = 'waiting'), running = running - (old.state = 'running'),
        suspended = suspended - (old.state = 'suspended'), failed = failed - (old.state = 'failed'),
        completed = completed - (old.state = 'completed'),
        cancelled = cancelled - (old.state = 'cancelled'),
        expired = expired - (old.state = 'expired')
    WHERE lane = old.lane;
    DELETE FROM relay_execution_data WHERE execution = old.seq;
    DELETE FROM relay_frames WHERE execution = old.seq;
    -- This has the trigger above look at the first in the key's queue.
    UPDATE relay_executions SET held_until_ms = held_until_ms WHERE seq = (
        SELECT seq FROM relay_executions
        WHERE concurrency_key = old.concurrency_key AND finished_at_ms IS NULL ORDER BY place LIMIT 1
    );
END;

CREATE TRIGGER IF NOT EXISTS relay_execution_event_removed AFTER DELETE ON relay_outbox
WHEN old.id IN (SELECT outbox_id FROM relay_execution_events)
BEGIN
    UPDATE relay_execution_events SET execution_id = NULL WHERE outbox_id = old.id;
    DELETE FROM relay_execution_events WHERE execution_id IS NULL AND outbox_id < (
        SELECT max(outbox_id) FROM relay_execution_events WHERE execution_id IS NULL
    );
END;

-- The inbox: the messages that a consumer has applied to this database.
CREATE TABLE IF NOT EXISTS relay_inbox (
    channel       TEXT NOT NULL,
    message_id    TEXT NOT NULL,
    expires_at_ms INTEGER NOT NULL,
    PRIMARY KEY (channel, message_id)
) WITHOUT ROWID;

CREATE INDEX IF NOT EXISTS relay_inbox_expiry ON relay_inbox (expires_at_ms);

-- Tables of the application's own design that the relay serves, as it was last told of them.
CREATE TABLE IF NOT EXISTS relay_sources (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    mapping    TEXT NOT NULL,
    database   BLOB NOT NULL,
    served     INTEGER NOT NULL DEFAULT 1,
    -- A row's digest is made from the salt and from these columns, a JSON array.
    salt       TEXT NOT NULL,
    digested   TEXT NOT NULL,
    -- For a table that is not marked: each row up to this id is finished, or has a state row.
    cursor     INTEGER NOT NULL,
    -- How often its ids have gone back. New state rows start from this.
    generation INTEGER NOT NULL DEFAULT 0,
    -- The table's columns, a JSON array, and its root page. They show a rename or a rebuild.
    columns    TEXT NOT NULL DEFAULT '[]',
    root_page  INTEGER NOT NULL DEFAULT 0,
    -- BabelQueue rows up to this id go by their envelope's id. NULL stands for the table's last.
    envelope_ids_through INTEGER DEFAULT 0
);

-- What such a table has no column for. A state row is "gone" once its id is free for another row.
CREATE TABLE IF NOT EXISTS relay_source_rows (
    source          INTEGER NOT NULL,
    id              INTEGER NOT NULL,
    digest          TEXT NOT NULL,
    -- How many earlier rows have had this id. It is part of a derived message id.
    generation      INTEGER NOT NULL DEFAULT 0,
    status          TEXT NOT NULL,
    attempts        INTEGER NOT NULL DEFAULT 0,
    refusals        INTEGER NOT NULL DEFAULT 0,
    error_code      TEXT,
    last_error      TEXT,
    retry_at_ms     INTEGER,
    failed_at_ms    INTEGER,
    published_at_ms INTEGER,
    stream          TEXT,
    stream_seq      INTEGER,
    batch_seq       INTEGER,
    duplicate       INTEGER,
    identity        TEXT,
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
WHERE status = 'dead' OR status = 'discarded';

-- The ids that a cursor has passed without sending a row. One that turns up there is still sent.
CREATE TABLE IF NOT EXISTS relay_source_gaps (
    source   INTEGER NOT NULL,
    last_id  INTEGER NOT NULL,
    first_id INTEGER NOT NULL,
    PRIMARY KEY (source, last_id)
) WITHOUT ROWID;

-- The sqlite3 shell goes on after an error. On a file of another format, this undoes what it did.
INSERT OR ROLLBACK INTO relay_meta (format_version) SELECT NULL
WHERE NOT EXISTS (SELECT 1 FROM relay_meta WHERE format_version = 2);

RELEASE relay_schema;
