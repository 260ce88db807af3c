BEGIN TRANSACTION;
CREATE TABLE mails (id INTEGER PRIMARY KEY AUTOINCREMENT, token TEXT);
INSERT INTO "mails" VALUES(1,'mail-1');
INSERT INTO "mails" VALUES(2,'mail-1');
INSERT INTO "mails" VALUES(3,'mail-2');
CREATE TABLE relay_capture_1_notes (id INTEGER PRIMARY KEY, op, at, k1);
INSERT INTO "relay_capture_1_notes" VALUES(1,'u',2.46140685172442113984e+06,1);
INSERT INTO "relay_capture_1_notes" VALUES(2,'d',2.46140685172442113984e+06,2);
CREATE TABLE relay_capture_2_notes (id INTEGER PRIMARY KEY, op, at, k1);
CREATE TABLE relay_capture_digests (
    capture INTEGER NOT NULL,
    key     BLOB NOT NULL,
    digest  INTEGER NOT NULL,
    PRIMARY KEY (capture, key)
) WITHOUT ROWID;
INSERT INTO "relay_capture_digests" VALUES(1,1,-4713494160388280666);
INSERT INTO "relay_capture_digests" VALUES(1,2,2505579848485634279);
CREATE TABLE relay_capture_groups (
    last_id  INTEGER NOT NULL,
    -- Their message ids start with it.
    token    TEXT NOT NULL,
    first_id INTEGER NOT NULL,
    subject  TEXT NOT NULL,
    -- What each of them counts for in the window of a backfill or a check, and 0 for a live change.
    weight   INTEGER NOT NULL,
    PRIMARY KEY (last_id, token)
) WITHOUT ROWID;
INSERT INTO "relay_capture_groups" VALUES(10,'27d175d0bb1b000171c1ce7280ab',9,'cdc.users',1);
CREATE TABLE relay_captures (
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
INSERT INTO "relay_captures" VALUES(1,'{"table":"users","subject":"cdc.users","columns":null,"exclude":["password"],"include":[],"known_columns":["id","email","password"],"known_key":["id"],"withheld":[]}','users','27d175d0',4,'live',NULL,2,NULL,'new',NULL,0,1798791987945,62,1798791987945,62,0,0,NULL,0,NULL,NULL);
INSERT INTO "relay_captures" VALUES(2,'{"table":"stock","subject":"cdc.stock","columns":null,"exclude":[],"include":[],"known_columns":["sku","count"],"known_key":["sku"],"withheld":[]}','stock','7edd53ec',1,'backfill',NULL,0,NULL,'new',NULL,1,0,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL);
CREATE TABLE relay_channel_cursors (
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
INSERT INTO "relay_channel_cursors" VALUES('SHOP','{RELAY_EVENTS_SHOP created}',0,0,0,1798791988091,'NDLANMZFIOR5T6X67X5VSZSZKD5OR6GRHKYYGUTJXAIEJDUXVMWFC2SA {SHOP created}');
CREATE TABLE relay_channels (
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
INSERT INTO "relay_channels" VALUES('stock','SHOP','["shop.returned", "shop.sold"]',21,30000,1,'870d18bddf82c452','8251eb42d1bac5e4',1,1798791985315,6,NULL);
CREATE TABLE relay_deliveries (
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
INSERT INTO "relay_deliveries" VALUES(1,1,'twice','stock','shop.sold','created',0,NULL,NULL,1,NULL,NULL,1798791986140,1798791987998,1798791987998,NULL,0,NULL);
CREATE TABLE relay_execution_data (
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
INSERT INTO "relay_execution_data" VALUES(1,1,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'6E756C6C');
INSERT INTO "relay_execution_data" VALUES(2,1,'traceback','0',0,NULL,NULL,NULL,'builtins.ValueError',NULL,X'54726163656261636B20286D6F737420726563656E742063616C6C206C617374293A0A202046696C6520222F776F726B2F6D61696E2F72656C61792F657865637574696F6E732F776F726B6572732F72756E6E65722E7079222C206C696E652037342C20696E205F72756E0A2020202076616C7565203D20617474656D70742E63616C6C287061727469616C2873656C662E5F6F6E5F77726974696E672C20617474656D707429290A2020202020202020202020205E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E0A202046696C6520222F776F726B2F6D61696E2F72656C61792F657865637574696F6E732F776F726B6572732F617474656D7074732E7079222C206C696E65203139382C20696E2063616C6C0A2020202072657475726E2073656C662E68616E646C65722E66756E6374696F6E2873656C662E6C656173652C202A636F6E6E290A20202020202020202020205E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E5E0A202046696C652022{folder in hex}2F6A6F62732E7079222C206C696E6520382C20696E2062726F6B656E0A2020202072616973652056616C75654572726F7228226E6F20706170657222290A56616C75654572726F723A206E6F2070617065720A');
INSERT INTO "relay_execution_data" VALUES(3,2,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'6669727374');
INSERT INTO "relay_execution_data" VALUES(4,3,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'7365636F6E64');
INSERT INTO "relay_execution_data" VALUES(5,4,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'7468697264');
INSERT INTO "relay_execution_data" VALUES(6,5,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'6E756C6C');
INSERT INTO "relay_execution_data" VALUES(7,5,'result','',NULL,NULL,NULL,NULL,NULL,NULL,X'6E756C6C');
INSERT INTO "relay_execution_data" VALUES(8,6,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'6E756C6C');
INSERT INTO "relay_execution_data" VALUES(9,6,'step','charge',0,1798791989674,0,NULL,NULL,NULL,X'2263686172676564206F6E636522');
INSERT INTO "relay_execution_data" VALUES(10,7,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'6E756C6C');
CREATE TABLE relay_execution_events (
    outbox_id    INTEGER PRIMARY KEY,
    -- Null for the newest event that has left the outbox. A reader behind it has missed one.
    execution_id TEXT,
    namespace    TEXT NOT NULL,
    lane         TEXT NOT NULL
) STRICT;
INSERT INTO "relay_execution_events" VALUES(5,'broken','default','broken');
INSERT INTO "relay_execution_events" VALUES(6,'broken','default','broken');
INSERT INTO "relay_execution_events" VALUES(7,'broken','default','broken');
INSERT INTO "relay_execution_events" VALUES(8,'broken','default','broken');
INSERT INTO "relay_execution_events" VALUES(11,'first','default','keyed');
INSERT INTO "relay_execution_events" VALUES(12,'second','default','keyed');
INSERT INTO "relay_execution_events" VALUES(13,'third','default','keyed');
INSERT INTO "relay_execution_events" VALUES(14,'first','default','keyed');
INSERT INTO "relay_execution_events" VALUES(15,'framed','default','framed');
INSERT INTO "relay_execution_events" VALUES(16,'first','default','keyed');
INSERT INTO "relay_execution_events" VALUES(17,'first','default','keyed');
INSERT INTO "relay_execution_events" VALUES(18,'framed','default','framed');
INSERT INTO "relay_execution_events" VALUES(20,'framed','default','framed');
INSERT INTO "relay_execution_events" VALUES(21,'framed','default','framed');
INSERT INTO "relay_execution_events" VALUES(22,'debounced','default','paused');
CREATE TABLE relay_executions (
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
INSERT INTO "relay_executions" VALUES(1,'broken','default','broken','failed',0,0,'',NULL,NULL,NULL,1,0,'c68113eedcd2f79ca383271000000001','vm:11051',NULL,NULL,0,NULL,NULL,'all',0,0,1000,60000,NULL,NULL,NULL,1798791986141,1798791986940,1798791986933,1798791986940,NULL,NULL,'ValueError: no paper','{}');
INSERT INTO "relay_executions" VALUES(2,'first','default','keyed','waiting',1,0,'',1798791990666,1798791989666,NULL,1,1,'26c2c5536d717fc540a8926c00000002','w','account',1,0,NULL,NULL,'all',3,1,1000,60000,NULL,NULL,NULL,1798791989663,1798791989666,1798791989665,NULL,NULL,NULL,'the lease of worker ''w'' expired','{}');
INSERT INTO "relay_executions" VALUES(3,'second','default','keyed','waiting',0,0,'',NULL,NULL,NULL,0,0,NULL,NULL,'account',2,1,NULL,NULL,'all',3,0,1000,60000,NULL,NULL,NULL,1798791989664,1798791989664,NULL,NULL,NULL,NULL,NULL,'{}');
INSERT INTO "relay_executions" VALUES(4,'third','default','keyed','waiting',0,0,'',NULL,NULL,NULL,0,0,NULL,NULL,'account',3,1,NULL,NULL,'all',3,0,1000,60000,NULL,NULL,NULL,1798791989665,1798791989665,NULL,NULL,NULL,NULL,NULL,'{}');
INSERT INTO "relay_executions" VALUES(5,'framed','default','framed','completed',0,0,'',NULL,NULL,NULL,1,0,'1df6b2a54d77620818a20d5700000005','w',NULL,NULL,0,NULL,NULL,'all',3,0,1000,60000,NULL,NULL,0,1798791989666,1798791989668,1798791989666,1798791989668,NULL,NULL,NULL,'{}');
INSERT INTO "relay_executions" VALUES(6,'stepped','default','stepped','waiting',1,0,'',1798791989675,1798791989674,NULL,1,0,'b9417ab8bc7e5eb91f3b0d6d00000006','w',NULL,NULL,0,NULL,NULL,'none',3,1,1,1,NULL,NULL,NULL,1798791989669,1798791989674,1798791989673,NULL,NULL,NULL,'no receipt','{}');
INSERT INTO "relay_executions" VALUES(7,'debounced','default','paused','waiting',0,0,'',NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,0,NULL,'account','all',3,0,1000,60000,NULL,NULL,NULL,1798791989674,1798791989674,NULL,NULL,NULL,NULL,NULL,'{}');
CREATE TABLE relay_frames (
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
INSERT INTO "relay_frames" VALUES(1,5,0,1798791989667,0,'durable',1,0,0,NULL,0.0,0,NULL,NULL,X'6C61737420776F726473',NULL);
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
CREATE TABLE relay_lanes (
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
INSERT INTO "relay_lanes" VALUES('broken',0,1798791986933,0,0,0,0,1,0,0);
INSERT INTO "relay_lanes" VALUES('framed',0,1798791989666,0,0,0,1,0,0,0);
INSERT INTO "relay_lanes" VALUES('keyed',0,1798791989665,3,0,0,0,0,0,0);
INSERT INTO "relay_lanes" VALUES('paused',1,1798791990272,1,0,0,0,0,0,0);
INSERT INTO "relay_lanes" VALUES('stepped',0,1798791989673,1,0,0,0,0,0,0);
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
INSERT INTO "relay_meta" VALUES(1,2,2,0,0);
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
INSERT INTO "relay_outbox" VALUES(1,'published',0,0,NULL,NULL,NULL,1798791986140,1798791987990,NULL,'SHOP',1,NULL,NULL,0,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'twice','shop.sold',NULL,NULL,'first');
INSERT INTO "relay_outbox" VALUES(2,'published',0,0,NULL,NULL,NULL,1798791986141,1798791987998,NULL,'SHOP',1,NULL,NULL,1,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'twice','shop.sold',NULL,NULL,'second');
INSERT INTO "relay_outbox" VALUES(3,'published',0,0,NULL,NULL,NULL,1798791986141,1798791987990,NULL,'SHOP',2,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'returned','shop.returned',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(5,'published',0,0,NULL,NULL,NULL,1798791986141,1798791987990,NULL,'WORK',11,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'26d1e725',NULL,'a98b0550394e5326d1e72561f66d44e7','executions.default.broken.lifecycle.created','execution:broken',NULL,'{"execution_id":"broken","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791986141,"namespace":"default","lane":"broken","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(6,'published',0,0,NULL,NULL,NULL,1798791986933,1798791987994,NULL,'WORK',12,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'fbed753f',NULL,'34b07d58869c5dfbed753f803e760dbe','executions.default.broken.lease.acquired','execution:broken',NULL,'{"execution_id":"broken","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798791986933,"namespace":"default","lane":"broken","tags":{},"lease_id":"c68113eedcd2f79ca383271000000001","lease_epoch":1,"worker":"vm:11051","expires_at_ms":1798792016933}');
INSERT INTO "relay_outbox" VALUES(7,'published',0,0,NULL,NULL,NULL,1798791986940,1798791987997,NULL,'WORK',13,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'4c98c104',NULL,'e3575c086322974c98c104b6192a7478','executions.default.broken.lease.released','execution:broken',NULL,'{"execution_id":"broken","kind":"lease","type":"released","state":"failed","attempt":0,"occurred_at_ms":1798791986940,"namespace":"default","lane":"broken","tags":{},"lease_id":"c68113eedcd2f79ca383271000000001","lease_epoch":1,"worker":"vm:11051","expires_at_ms":1798792016933}');
INSERT INTO "relay_outbox" VALUES(8,'published',0,0,NULL,NULL,NULL,1798791986940,1798791987998,NULL,'WORK',14,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'e170e61f',NULL,'6ea5b33c6f37e0e170e61f0f80487a98','executions.default.broken.completion.failed','execution:broken',NULL,'{"execution_id":"broken","kind":"completion","type":"failed","state":"failed","attempt":0,"occurred_at_ms":1798791986940,"namespace":"default","lane":"broken","tags":{},"reason":"ValueError: no paper","permanent":false}');
INSERT INTO "relay_outbox" VALUES(9,'published',0,0,NULL,NULL,NULL,1798791987928,1798791987990,NULL,'SHOP',4,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'0171c1ce',NULL,'27d175d0bb1b000171c1ce7280ab0000','cdc.users','cdc.users[1]',NULL,'{"op":"r","before":null,"after":{"id":1,"email":"ann@example.com"},"source":{"connector":"relay","db":"shop.db","table":"users","key":["id"],"snapshot":"true","ts_ms":1798791987928},"ts_ms":1798791987928}');
INSERT INTO "relay_outbox" VALUES(10,'published',0,0,NULL,NULL,NULL,1798791987928,1798791987990,NULL,'SHOP',5,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'0171c1ce',NULL,'27d175d0bb1b000171c1ce7280ab0001','cdc.users','cdc.users[2]',NULL,'{"op":"r","before":null,"after":{"id":2,"email":"bob@example.com"},"source":{"connector":"relay","db":"shop.db","table":"users","key":["id"],"snapshot":"true","ts_ms":1798791987928},"ts_ms":1798791987928}');
INSERT INTO "relay_outbox" VALUES(11,'pending',0,0,NULL,NULL,NULL,1798791989663,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'b99b42ac',NULL,'4659490e192254b99b42ac2ea145dff9','executions.default.keyed.lifecycle.created','execution:first',NULL,'{"execution_id":"first","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791989663,"namespace":"default","lane":"keyed","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(12,'pending',0,0,NULL,NULL,NULL,1798791989664,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'90c4b8eb',NULL,'ec3f57215c221190c4b8ebce4adcb284','executions.default.keyed.lifecycle.created','execution:second',NULL,'{"execution_id":"second","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791989664,"namespace":"default","lane":"keyed","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(13,'pending',0,0,NULL,NULL,NULL,1798791989665,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'949889c7',NULL,'840e44a0b9598d949889c7a976275cca','executions.default.keyed.lifecycle.created','execution:third',NULL,'{"execution_id":"third","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791989665,"namespace":"default","lane":"keyed","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(14,'pending',0,0,NULL,NULL,NULL,1798791989665,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'fd269adf',NULL,'2608830640ede1fd269adffb15c67445','executions.default.keyed.lease.acquired','execution:first',NULL,'{"execution_id":"first","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798791989665,"namespace":"default","lane":"keyed","tags":{},"lease_id":"26c2c5536d717fc540a8926c00000002","lease_epoch":1,"worker":"w","expires_at_ms":1798791989666}');
INSERT INTO "relay_outbox" VALUES(15,'pending',0,0,NULL,NULL,NULL,1798791989666,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'1951784e',NULL,'0eadd0660ccfef1951784e22ee478109','executions.default.framed.lifecycle.created','execution:framed',NULL,'{"execution_id":"framed","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791989666,"namespace":"default","lane":"framed","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(16,'pending',0,0,NULL,NULL,NULL,1798791989666,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'f51315c1',NULL,'fabbb9ba14b861f51315c1e3ba41734d','executions.default.keyed.lease.expired','execution:first',NULL,'{"execution_id":"first","kind":"lease","type":"expired","state":"waiting","attempt":0,"occurred_at_ms":1798791989666,"namespace":"default","lane":"keyed","tags":{},"lease_id":"26c2c5536d717fc540a8926c00000002","lease_epoch":1,"worker":"w","expires_at_ms":1798791989666}');
INSERT INTO "relay_outbox" VALUES(17,'pending',0,0,NULL,NULL,NULL,1798791989666,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'bbaff34e',NULL,'e00575a6933e70bbaff34efc9cd16010','executions.default.keyed.lifecycle.retrying','execution:first',NULL,'{"execution_id":"first","kind":"lifecycle","type":"retrying","state":"waiting","attempt":1,"occurred_at_ms":1798791989666,"namespace":"default","lane":"keyed","tags":{},"reason":"the lease of worker ''w'' expired","due_at_ms":1798791990666}');
INSERT INTO "relay_outbox" VALUES(18,'pending',0,0,NULL,NULL,NULL,1798791989666,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'f7596e78',NULL,'13f254db5da58df7596e78016e692c6f','executions.default.framed.lease.acquired','execution:framed',NULL,'{"execution_id":"framed","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798791989666,"namespace":"default","lane":"framed","tags":{},"lease_id":"1df6b2a54d77620818a20d5700000005","lease_epoch":1,"worker":"w","expires_at_ms":1798792019666}');
INSERT INTO "relay_outbox" VALUES(19,'pending',0,0,NULL,NULL,NULL,1798791989668,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'a2a5703f',NULL,'f1ba8183971da5a2a5703fa991758a4c','frames.default.framed.framed.0','frames:framed:0','{"Relay-Frame-Id":"1798791989667-0","Relay-Frame-Mode":"durable"}',X'6C61737420776F726473');
INSERT INTO "relay_outbox" VALUES(20,'pending',0,0,NULL,NULL,NULL,1798791989668,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','frames:framed:0','9fe2e862',NULL,'f26df7fe4aa2239fe2e862eacc3ff283','executions.default.framed.lease.released','execution:framed',NULL,'{"execution_id":"framed","kind":"lease","type":"released","state":"completed","attempt":0,"occurred_at_ms":1798791989668,"namespace":"default","lane":"framed","tags":{},"lease_id":"1df6b2a54d77620818a20d5700000005","lease_epoch":1,"worker":"w","expires_at_ms":1798792019666}');
INSERT INTO "relay_outbox" VALUES(21,'pending',0,0,NULL,NULL,NULL,1798791989668,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000','frames:framed:0','b422ca51',NULL,'3ff203deb4d7f1b422ca51f4c7fe8392','executions.default.framed.completion.completed','execution:framed',NULL,'{"execution_id":"framed","kind":"completion","type":"completed","state":"completed","attempt":0,"occurred_at_ms":1798791989668,"namespace":"default","lane":"framed","tags":{}}');
INSERT INTO "relay_outbox" VALUES(22,'pending',0,0,NULL,NULL,NULL,1798791989674,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'08b3ef45',NULL,'93cf69654a779a08b3ef45ef9b7eddc4','executions.default.paused.lifecycle.created','execution:debounced',NULL,'{"execution_id":"debounced","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791989674,"namespace":"default","lane":"paused","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
CREATE TABLE relay_schedules (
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
INSERT INTO "relay_schedules" VALUES('reports','yearly','UTC 0 0 1 1 *',1798791986933,1798791986933,'[]');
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
INSERT INTO "relay_source_rows" VALUES(1,1,'d30060122fe2af5ef665efbaa0f7f6aa',0,'published',0,0,NULL,NULL,NULL,NULL,1798791987994,'SHOP',6,NULL,0,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_source_rows" VALUES(1,2,'e65be81ca82186a910d28f5cbe5cfc5a',0,'published',0,0,NULL,NULL,NULL,NULL,1798791988005,'SHOP',6,NULL,1,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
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
INSERT INTO "relay_sources" VALUES(1,'mails','{"table":"mails","name":"mails","subject":"shop.mail","message_id":"token"}',X'{folder in hex}2F73686F702E6462',1,'c7ddef86803c1ccd','["id", "token"]',2,0,'["id", "token"]',25,0);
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
INSERT INTO "relay_streams" VALUES('SHOP','{SHOP created}',1,6,X'6D61696C2D31',1798791987994,6,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_streams" VALUES('WORK','{WORK created}',1,14,X'3665613562333363366633376530653137306536316630663830343837613938',1798791987998,10,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE stock (sku TEXT PRIMARY KEY, count INTEGER);
INSERT INTO "stock" VALUES('hat',3);
INSERT INTO "stock" VALUES('cap',4);
CREATE TABLE users (id INTEGER PRIMARY KEY, email TEXT UNIQUE, password TEXT);
INSERT INTO "users" VALUES(1,'ann@example.org','secret');
CREATE INDEX relay_outbox_pending ON relay_outbox (id) WHERE status = 'pending';
CREATE INDEX relay_outbox_dead ON relay_outbox (id) WHERE status = 'dead';
CREATE INDEX relay_outbox_delayed ON relay_outbox (deliver_at_ms)
WHERE deliver_at_ms > created_at_ms AND deliver_at_ms < 1e18 AND status = 'pending';
CREATE INDEX relay_outbox_delayed_id ON relay_outbox (message_id)
WHERE deliver_at_ms > created_at_ms AND deliver_at_ms < 1e18 AND status = 'pending';
CREATE UNIQUE INDEX relay_deliveries_row ON relay_deliveries (outbox_id, channel);
CREATE INDEX relay_deliveries_open ON relay_deliveries (status, channel, stream_seq)
    WHERE status = 'created' OR status = 'error' OR status = 'closed';
CREATE INDEX relay_deliveries_resent ON relay_deliveries (status, channel, resend_seq)
    WHERE resend_id IS NOT NULL AND status <> 'acked';
CREATE INDEX relay_deliveries_execution ON relay_deliveries (execution_id)
    WHERE execution_id IS NOT NULL;
CREATE TRIGGER relay_deliveries_prune AFTER DELETE ON relay_outbox
BEGIN
    DELETE FROM relay_deliveries WHERE outbox_id = OLD.id;
END;
CREATE INDEX relay_capture_groups_subject ON relay_capture_groups (subject, weight);
CREATE TRIGGER relay_capture_1_insert AFTER INSERT ON "users" BEGIN
    INSERT INTO relay_capture_1_notes (op, at, k1) VALUES ('c', julianday('now'), NEW."id") /* relay capture 1 {%22table%22:%22users%22,%22subject%22:%22cdc.users%22,%22columns%22:null,%22exclude%22:[%22password%22],%22include%22:[],%22known_columns%22:[%22id%22,%22email%22,%22password%22],%22known_key%22:[%22id%22],%22withheld%22:[]} */;
END;
CREATE TRIGGER relay_capture_1_update AFTER UPDATE ON "users" BEGIN
    INSERT INTO relay_capture_1_notes (op, at, k1) SELECT 'd', julianday('now'), OLD."id" WHERE OLD."id" IS NOT NEW."id" COLLATE BINARY OR typeof(OLD."id") <> typeof(NEW."id");
    INSERT INTO relay_capture_1_notes (op, at, k1) VALUES (CASE WHEN OLD."id" IS NOT NEW."id" COLLATE BINARY OR typeof(OLD."id") <> typeof(NEW."id") THEN 'c' ELSE 'u' END, julianday('now'), NEW."id");
END;
CREATE TRIGGER relay_capture_1_delete AFTER DELETE ON "users" BEGIN
    INSERT INTO relay_capture_1_notes (op, at, k1) VALUES ('d', julianday('now'), OLD."id");
END;
CREATE TRIGGER relay_capture_1_before_insert BEFORE INSERT ON "users" BEGIN
    INSERT INTO relay_capture_1_notes (op, at, k1) SELECT 'x', julianday('now'), (SELECT "id" FROM "users" AS relay_row WHERE ("email") = NEW."email" COLLATE "BINARY") FROM (SELECT NULL AS "email") AS new WHERE EXISTS (SELECT 1 FROM "users" AS relay_row WHERE ("email") = NEW."email" COLLATE "BINARY");
END;
CREATE TRIGGER relay_capture_1_before_update BEFORE UPDATE OF "email" ON "users" BEGIN
    INSERT INTO relay_capture_1_notes (op, at, k1) SELECT 'x', julianday('now'), (SELECT "id" FROM "users" AS relay_row WHERE ("email") = NEW."email" COLLATE "BINARY" AND NOT ("id" IS OLD."id" COLLATE BINARY)) FROM (SELECT NULL AS "email") AS new WHERE EXISTS (SELECT 1 FROM "users" AS relay_row WHERE ("email") = NEW."email" COLLATE "BINARY" AND NOT ("id" IS OLD."id" COLLATE BINARY));
END;
CREATE TRIGGER relay_capture_1_hidden AFTER UPDATE OF "password" ON "users" BEGIN
    SELECT 1;
END;
CREATE UNIQUE INDEX relay_executions_id ON relay_executions (id);
CREATE INDEX relay_executions_ready
    ON relay_executions (lane, needs, priority DESC, seq, deadline_at_ms)
    WHERE state = 'waiting' AND timer_at_ms IS NULL AND blocked = 0;
CREATE INDEX relay_executions_delayed ON relay_executions (lane, timer_at_ms)
    WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND blocked = 0;
CREATE INDEX relay_executions_timed ON relay_executions (timer_at_ms)
    WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL;
CREATE INDEX relay_executions_timer_set ON relay_executions (timer_set_at_ms)
    WHERE timer_set_at_ms IS NOT NULL;
CREATE INDEX relay_executions_deadline ON relay_executions (deadline_at_ms)
    WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL;
CREATE INDEX relay_executions_finished ON relay_executions (finished_at_ms)
    WHERE finished_at_ms IS NOT NULL;
CREATE INDEX relay_executions_queued ON relay_executions (concurrency_key, place)
    WHERE concurrency_key IS NOT NULL AND finished_at_ms IS NULL;
CREATE INDEX relay_executions_held ON relay_executions (held_until_ms)
    WHERE held_until_ms IS NOT NULL AND state <> 'running';
CREATE INDEX relay_executions_debounced ON relay_executions (lane, debounce_key)
    WHERE debounce_key IS NOT NULL AND started_at_ms IS NULL AND finished_at_ms IS NULL;
CREATE UNIQUE INDEX relay_execution_data_name
    ON relay_execution_data (execution, kind, name);
CREATE INDEX relay_execution_data_kept
    ON relay_execution_data (execution, waitpoint) WHERE state = 'kept';
CREATE INDEX relay_execution_events_execution
    ON relay_execution_events (execution_id);
CREATE UNIQUE INDEX relay_frames_id ON relay_frames (execution, attempt, ms, seq);
CREATE INDEX relay_frames_best_effort ON relay_frames (execution, attempt, appended)
    WHERE mode = 'best_effort';
CREATE INDEX relay_frames_summary ON relay_frames (execution, attempt)
    WHERE document IS NOT NULL;
CREATE TRIGGER relay_executions_added AFTER INSERT ON relay_executions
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
CREATE TRIGGER relay_executions_moved AFTER UPDATE OF lane, state ON relay_executions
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
CREATE TRIGGER relay_executions_key_passed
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
CREATE TRIGGER relay_executions_removed AFTER DELETE ON relay_executions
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
CREATE TRIGGER relay_execution_event_removed AFTER DELETE ON relay_outbox
WHEN old.id IN (SELECT outbox_id FROM relay_execution_events)
BEGIN
    UPDATE relay_execution_events SET execution_id = NULL WHERE outbox_id = old.id;
    DELETE FROM relay_execution_events WHERE execution_id IS NULL AND outbox_id < (
        SELECT max(outbox_id) FROM relay_execution_events WHERE execution_id IS NULL
    );
END;
CREATE INDEX relay_source_rows_pending ON relay_source_rows (source, id)
WHERE status = 'pending';
CREATE INDEX relay_source_rows_dead ON relay_source_rows (source, id)
WHERE status = 'dead' OR status = 'discarded';
CREATE TRIGGER relay_capture_2_insert AFTER INSERT ON "stock" BEGIN
    INSERT INTO relay_capture_2_notes (op, at, k1) VALUES ('c', julianday('now'), NEW."sku") /* relay capture 2 {%22table%22:%22stock%22,%22subject%22:%22cdc.stock%22,%22columns%22:null,%22exclude%22:[],%22include%22:[],%22known_columns%22:[%22sku%22,%22count%22],%22known_key%22:[%22sku%22],%22withheld%22:[]} */;
END;
CREATE TRIGGER relay_capture_2_update AFTER UPDATE ON "stock" BEGIN
    INSERT INTO relay_capture_2_notes (op, at, k1) SELECT 'd', julianday('now'), OLD."sku" WHERE OLD."sku" IS NOT NEW."sku" COLLATE BINARY OR typeof(OLD."sku") <> typeof(NEW."sku");
    INSERT INTO relay_capture_2_notes (op, at, k1) VALUES (CASE WHEN OLD."sku" IS NOT NEW."sku" COLLATE BINARY OR typeof(OLD."sku") <> typeof(NEW."sku") THEN 'c' ELSE 'u' END, julianday('now'), NEW."sku");
END;
CREATE TRIGGER relay_capture_2_delete AFTER DELETE ON "stock" BEGIN
    INSERT INTO relay_capture_2_notes (op, at, k1) VALUES ('d', julianday('now'), OLD."sku");
END;
CREATE TRIGGER relay_capture_2_before_insert BEFORE INSERT ON "stock" BEGIN
    INSERT INTO relay_capture_2_notes (op, at, k1) SELECT 'x', julianday('now'), (SELECT "sku" FROM "stock" AS relay_row WHERE ("sku") = NEW."sku" COLLATE "BINARY") FROM (SELECT NULL AS "sku") AS new WHERE EXISTS (SELECT 1 FROM "stock" AS relay_row WHERE ("sku") = NEW."sku" COLLATE "BINARY");
    INSERT INTO relay_capture_2_notes (op, at, k1) SELECT 'x', julianday('now'), (SELECT "sku" FROM "stock" AS relay_row WHERE (rowid) = NEW."rowid" COLLATE "BINARY") FROM (SELECT NULL) AS new WHERE EXISTS (SELECT 1 FROM "stock" AS relay_row WHERE (rowid) = NEW."rowid" COLLATE "BINARY");
END;
CREATE TRIGGER relay_capture_2_before_update BEFORE UPDATE OF "sku", "rowid", "_rowid_", "oid" ON "stock" BEGIN
    INSERT INTO relay_capture_2_notes (op, at, k1) SELECT 'x', julianday('now'), (SELECT "sku" FROM "stock" AS relay_row WHERE ("sku") = NEW."sku" COLLATE "BINARY" AND NOT ("sku" IS OLD."sku" COLLATE BINARY)) FROM (SELECT NULL AS "sku") AS new WHERE EXISTS (SELECT 1 FROM "stock" AS relay_row WHERE ("sku") = NEW."sku" COLLATE "BINARY" AND NOT ("sku" IS OLD."sku" COLLATE BINARY));
    INSERT INTO relay_capture_2_notes (op, at, k1) SELECT 'x', julianday('now'), (SELECT "sku" FROM "stock" AS relay_row WHERE (rowid) = NEW."rowid" COLLATE "BINARY" AND NOT ("sku" IS OLD."sku" COLLATE BINARY)) FROM (SELECT NULL) AS new WHERE EXISTS (SELECT 1 FROM "stock" AS relay_row WHERE (rowid) = NEW."rowid" COLLATE "BINARY" AND NOT ("sku" IS OLD."sku" COLLATE BINARY));
END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('mails',3);
INSERT INTO "sqlite_sequence" VALUES('relay_outbox',23);
INSERT INTO "sqlite_sequence" VALUES('relay_deliveries',1);
INSERT INTO "sqlite_sequence" VALUES('relay_frames',1);
COMMIT;
