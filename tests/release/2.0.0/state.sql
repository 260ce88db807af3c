BEGIN TRANSACTION;
CREATE TABLE relay_identities (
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
CREATE TABLE relay_meta (
    -- The key is named for the format, so that one format's SQL fails at once on another's file.
    format_2       INTEGER PRIMARY KEY CHECK (format_2 = 1),
    format_version INTEGER NOT NULL,
    -- Raised by every operator's change: the daemon then forgets what it remembers and reads again.
    epoch          INTEGER NOT NULL DEFAULT 0,
    paused         INTEGER NOT NULL DEFAULT 0,
    -- No row that is newer was sent by an earlier release.
    migrated_at_ms INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "relay_meta" VALUES(1,2,0,0,0);
CREATE TABLE relay_outbox (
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
CREATE TABLE relay_source_gaps (
    source   INTEGER NOT NULL,
    last_id  INTEGER NOT NULL,
    first_id INTEGER NOT NULL,
    PRIMARY KEY (source, last_id)
) WITHOUT ROWID;
INSERT INTO "relay_source_gaps" VALUES(1,0,-9223372036854775807);
CREATE TABLE relay_source_rows (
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
INSERT INTO "relay_source_rows" VALUES(1,1,'dbcfb6dae196bbf529e70b80a0da1e8f',0,'published',0,0,NULL,NULL,NULL,NULL,1798791983967,'ORDERS',6,NULL,0,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_source_rows" VALUES(1,2,'3290052f60be9319b8dbef8352c6d1b6',0,'pending',1,1,'no_stream','no stream takes late.event; create one, or add the subject to a stream',1798791984315,1798791983978,NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL,'3290052f60be9319b8dbef8352c6d1b6','late.event','b',NULL,'{"id":2,"topic":"late.event","account":"b","what":"failing"}');
INSERT INTO "relay_source_rows" VALUES(1,3,'ecc00151a5679951a74f27a820592bb3',0,'dead',1,0,'invalid','subject contains ''*''; use no spaces, control characters or wildcards',NULL,1798791983952,NULL,NULL,NULL,NULL,NULL,NULL,1,NULL,NULL,'ecc00151a5679951a74f27a820592bb3','orders.*','c',NULL,'{"id":3,"topic":"orders.*","account":"c","what":"dead"}');
INSERT INTO "relay_source_rows" VALUES(1,4,'80df589c3cad1601efb32de813ae2eaf',0,'published',0,0,NULL,NULL,NULL,NULL,1798791983972,'ORDERS',7,NULL,0,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE relay_sources (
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
INSERT INTO "relay_sources" VALUES(1,'events','{"table":"events","name":"events","mode":"follow","subject":"topic","key":"account"}',X'{folder in hex}2F666F6C6C6F7765642E6462',1,'ffab86aa08e8c8c1','["account", "id", "topic", "what"]',4,0,'["id", "topic", "account", "what"]',2,0);
CREATE TABLE relay_streams (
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
INSERT INTO "relay_streams" VALUES('ORDERS','{ORDERS created}',1,7,X'3830646635383963336361643136303165666233326465383133616532656166',1798791983972,7,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE INDEX relay_outbox_pending ON relay_outbox (id) WHERE status = 'pending';
CREATE INDEX relay_outbox_dead ON relay_outbox (id) WHERE status = 'dead';
CREATE INDEX relay_outbox_delayed ON relay_outbox (deliver_at_ms)
WHERE deliver_at_ms > created_at_ms AND deliver_at_ms < 1e18 AND status = 'pending';
CREATE INDEX relay_outbox_delayed_id ON relay_outbox (message_id)
WHERE deliver_at_ms > created_at_ms AND deliver_at_ms < 1e18 AND status = 'pending';
CREATE INDEX relay_source_rows_pending ON relay_source_rows (source, id)
WHERE status = 'pending';
CREATE INDEX relay_source_rows_dead ON relay_source_rows (source, id)
WHERE status = 'dead' OR status = 'discarded';
DELETE FROM "sqlite_sequence";
COMMIT;
