BEGIN TRANSACTION;
CREATE TABLE audit (id INTEGER PRIMARY KEY AUTOINCREMENT, action);
INSERT INTO "audit" VALUES(1,'sent');
INSERT INTO "audit" VALUES(2,'new');
CREATE TABLE jobs (id INTEGER PRIMARY KEY, topic, payload, account, state DEFAULT 'NEW');
INSERT INTO "jobs" VALUES(1,'orders.job','sent','a','SENT');
INSERT INTO "jobs" VALUES(2,'late.job','failing','b','NEW');
INSERT INTO "jobs" VALUES(3,'orders.job','new','b','NEW');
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
INSERT INTO "relay_channel_cursors" VALUES('ORDERS','{RELAY_EVENTS_ORDERS created}',1,0,0,1798791982811,'NDLANMZFIOR5T6X67X5VSZSZKD5OR6GRHKYYGUTJXAIEJDUXVMWFC2SA {ORDERS created}');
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
INSERT INTO "relay_channels" VALUES('billing','ORDERS','["orders.created"]',21,30000,1,'647664e23f1ce64a','3dc1958c5b240269',1,1798791980052,0,NULL);
INSERT INTO "relay_channels" VALUES('shipping','ORDERS','["orders.paid"]',21,30000,1,'647664e23f1ce64a','f27df2206121d753',1,1798791981058,0,NULL);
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
INSERT INTO "relay_deliveries" VALUES(1,1,'sent-1','billing','orders.created','created',0,NULL,NULL,1,NULL,NULL,1798791981226,1798791982508,1798791982508,NULL,0,NULL);
INSERT INTO "relay_deliveries" VALUES(2,2,'sent-2','billing','orders.created','created',0,NULL,NULL,4,NULL,NULL,1798791981226,1798791982508,1798791982508,NULL,0,NULL);
INSERT INTO "relay_deliveries" VALUES(3,3,'terminated','shipping','orders.paid','error',0,'the service terminated it',NULL,2,NULL,NULL,1798791981226,1798791982508,1798791982811,NULL,0,NULL);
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
INSERT INTO "relay_execution_data" VALUES(1,1,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'6669727374');
INSERT INTO "relay_execution_data" VALUES(2,1,'result','',NULL,NULL,NULL,NULL,NULL,NULL,X'FF');
INSERT INTO "relay_execution_data" VALUES(3,2,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'7365636F6E64');
INSERT INTO "relay_execution_data" VALUES(4,3,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'7468697264');
INSERT INTO "relay_execution_data" VALUES(5,4,'payload','',NULL,NULL,NULL,NULL,NULL,NULL,X'666F75727468');
CREATE TABLE relay_execution_events (
    outbox_id    INTEGER PRIMARY KEY,
    -- Null for the newest event that has left the outbox. A reader behind it has missed one.
    execution_id TEXT,
    namespace    TEXT NOT NULL,
    lane         TEXT NOT NULL
) STRICT;
INSERT INTO "relay_execution_events" VALUES(9,'done','default','mail');
INSERT INTO "relay_execution_events" VALUES(10,'done','default','mail');
INSERT INTO "relay_execution_events" VALUES(11,'done','default','mail');
INSERT INTO "relay_execution_events" VALUES(12,'done','default','mail');
INSERT INTO "relay_execution_events" VALUES(13,'suspended','default','mail');
INSERT INTO "relay_execution_events" VALUES(14,'suspended','default','mail');
INSERT INTO "relay_execution_events" VALUES(17,'suspended','default','mail');
INSERT INTO "relay_execution_events" VALUES(18,'suspended','default','mail');
INSERT INTO "relay_execution_events" VALUES(21,'waiting','default','mail');
INSERT INTO "relay_execution_events" VALUES(22,'abandoned','default','print');
INSERT INTO "relay_execution_events" VALUES(23,'abandoned','default','print');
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
INSERT INTO "relay_executions" VALUES(1,'done','default','mail','completed',0,0,'',NULL,NULL,NULL,1,0,'82b03928a4a339c1b8fda7bd00000001','w',NULL,NULL,0,NULL,NULL,'all',3,0,1000,60000,NULL,NULL,NULL,1798791981226,1798791981242,1798791981241,1798791981242,NULL,NULL,NULL,'{"team":"shop"}');
INSERT INTO "relay_executions" VALUES(2,'suspended','default','mail','suspended',0,0,'smtp ',NULL,NULL,NULL,1,0,'d8d6d5d21c20c2c4bd8ba16a00000002','w',NULL,NULL,0,NULL,NULL,'all',3,0,1000,60000,'approval',NULL,0,1798791981243,1798791981253,1798791981245,NULL,50.0,'half',NULL,'{}');
INSERT INTO "relay_executions" VALUES(3,'waiting','default','mail','waiting',0,0,'',NULL,NULL,NULL,0,0,NULL,NULL,NULL,NULL,0,NULL,NULL,'all',3,0,1000,60000,NULL,NULL,NULL,1798791982860,1798791982860,NULL,NULL,NULL,NULL,NULL,'{}');
INSERT INTO "relay_executions" VALUES(4,'abandoned','default','print','running',0,0,'',1798791982867,1798791982866,NULL,1,0,'e13b3b09776d2dee0b0d950200000004','w',NULL,NULL,0,NULL,NULL,'all',3,0,1,1,NULL,NULL,NULL,1798791982865,1798791982866,1798791982866,NULL,NULL,NULL,NULL,'{}');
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
INSERT INTO "relay_frames" VALUES(1,2,0,1798791981246,0,'durable',1,0,0,NULL,0.0,0,NULL,'{"Level":"info"}',X'6C696E652031',NULL);
INSERT INTO "relay_frames" VALUES(2,2,0,1798791981249,0,'summary',2,0,0,NULL,0.0,1,1798791981249,NULL,X'7B227061676573223A317D','{"pages":1}');
INSERT INTO "relay_frames" VALUES(3,2,0,1798791981253,0,'best_effort',2,1,0,1798791981253,0.0,1,1798791981249,NULL,X'FF',NULL);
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
INSERT INTO "relay_lanes" VALUES('mail',0,1798791981245,1,0,1,1,0,0,0);
INSERT INTO "relay_lanes" VALUES('print',0,1798791982866,0,1,0,0,0,0,0);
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
INSERT INTO "relay_outbox" VALUES(1,'published',0,0,NULL,NULL,NULL,1798791981226,1798791982501,NULL,'ORDERS',1,NULL,NULL,0,NULL,X'000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'sent-1','orders.created','a','{"Tenant":"shop"}','{}');
INSERT INTO "relay_outbox" VALUES(2,'published',0,0,NULL,NULL,NULL,1798791981226,1798791982508,NULL,'ORDERS',4,NULL,NULL,0,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'sent-2','orders.created','a',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(3,'published',0,0,NULL,NULL,NULL,1798791981226,1798791982501,NULL,'ORDERS',2,NULL,NULL,0,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'terminated','orders.paid',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(4,'pending',1,1,'no_stream','no stream takes late.order; create one, or add the subject to a stream',1798791982959,1798791981226,NULL,1798791982510,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'failing','late.order','b',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(5,'pending',0,0,NULL,NULL,NULL,1798791981226,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'behind-failing','orders.created','b',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(6,'dead',1,0,'invalid','subject contains ''*''; use no spaces, control characters or wildcards',NULL,1798791981226,NULL,1798791982491,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'d05b68aa',NULL,'dead','orders.*','c',NULL,NULL);
INSERT INTO "relay_outbox" VALUES(7,'pending',0,0,NULL,NULL,NULL,1798791981226,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'behind-dead','orders.created','c',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(8,'pending',0,0,NULL,NULL,NULL,1798791981226,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,7258118400000,'delayed','orders.created',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(9,'published',0,0,NULL,NULL,NULL,1798791981226,1798791982501,NULL,'WORK',1,NULL,NULL,0,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'3197c61d',NULL,'b62d23bd6ce2c83197c61dc796c16869','executions.default.mail.lifecycle.created','execution:done',NULL,'{"execution_id":"done","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791981226,"namespace":"default","lane":"mail","tags":{"team":"shop"},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(10,'published',0,0,NULL,NULL,NULL,1798791981241,1798791982508,NULL,'WORK',4,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'3bba801e',NULL,'7e66a34f88e8a33bba801ec1b1111829','executions.default.mail.lease.acquired','execution:done',NULL,'{"execution_id":"done","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798791981241,"namespace":"default","lane":"mail","tags":{"team":"shop"},"lease_id":"82b03928a4a339c1b8fda7bd00000001","lease_epoch":1,"worker":"w","expires_at_ms":1798792011241}');
INSERT INTO "relay_outbox" VALUES(11,'published',0,0,NULL,NULL,NULL,1798791981242,1798791982508,NULL,'WORK',7,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'f736af39',NULL,'aba39bca2df7d2f736af396fa4cb40c5','executions.default.mail.lease.released','execution:done',NULL,'{"execution_id":"done","kind":"lease","type":"released","state":"completed","attempt":0,"occurred_at_ms":1798791981242,"namespace":"default","lane":"mail","tags":{"team":"shop"},"lease_id":"82b03928a4a339c1b8fda7bd00000001","lease_epoch":1,"worker":"w","expires_at_ms":1798792011241}');
INSERT INTO "relay_outbox" VALUES(12,'published',0,0,NULL,NULL,NULL,1798791981242,1798791982509,NULL,'WORK',9,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'8ea0d0b9',NULL,'600d76ebe1da338ea0d0b99997826867','executions.default.mail.completion.completed','execution:done',NULL,'{"execution_id":"done","kind":"completion","type":"completed","state":"completed","attempt":0,"occurred_at_ms":1798791981242,"namespace":"default","lane":"mail","tags":{"team":"shop"}}');
INSERT INTO "relay_outbox" VALUES(13,'published',0,0,NULL,NULL,NULL,1798791981243,1798791982501,NULL,'WORK',2,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'242f8114',NULL,'94200099778574242f81146b46f192bb','executions.default.mail.lifecycle.created','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791981243,"namespace":"default","lane":"mail","tags":{},"priority":0,"capabilities":["smtp"],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(14,'published',0,0,NULL,NULL,NULL,1798791981245,1798791982508,NULL,'WORK',5,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'cc9d73a4',NULL,'d99005a104ce6fcc9d73a4742a44ec75','executions.default.mail.lease.acquired','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798791981245,"namespace":"default","lane":"mail","tags":{},"lease_id":"d8d6d5d21c20c2c4bd8ba16a00000002","lease_epoch":1,"worker":"w","expires_at_ms":1798792011245}');
INSERT INTO "relay_outbox" VALUES(15,'published',0,0,NULL,NULL,NULL,1798791981248,1798791982501,NULL,'WORK',3,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'00880a06',NULL,'18714ce2eed08900880a06bf84b2e3fd','frames.default.mail.suspended.0','frames:suspended:0','{"Relay-Frame-Id":"1798791981246-0","Relay-Frame-Mode":"durable","Level":"info"}',X'6C696E652031');
INSERT INTO "relay_outbox" VALUES(16,'published',0,0,NULL,NULL,NULL,1798791981253,1798791982508,NULL,'WORK',6,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'23f9d403',NULL,'5e18c849e8e2c523f9d40322b4d510bc','frames.default.mail.suspended.0','frames:suspended:0','{"Relay-Frame-Id":"1798791981249-0","Relay-Frame-Mode":"summary","Relay-Summary-Version":"1"}',X'7B227061676573223A317D');
INSERT INTO "relay_outbox" VALUES(17,'published',0,0,NULL,NULL,NULL,1798791981253,1798791982508,NULL,'WORK',8,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000','frames:suspended:0','ae1d0fd7',NULL,'fe442e017c4e28ae1d0fd708db01e61e','executions.default.mail.lease.released','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lease","type":"released","state":"suspended","attempt":0,"occurred_at_ms":1798791981253,"namespace":"default","lane":"mail","tags":{},"lease_id":"d8d6d5d21c20c2c4bd8ba16a00000002","lease_epoch":1,"worker":"w","expires_at_ms":1798792011245}');
INSERT INTO "relay_outbox" VALUES(18,'published',0,0,NULL,NULL,NULL,1798791981253,1798791982509,NULL,'WORK',10,NULL,NULL,0,NULL,X'00000000000000000000000000000000000000000000000000000000000000000000000000000000000000','frames:suspended:0','cedcc45a',NULL,'a7a2546661c04acedcc45a689cf7ec5b','executions.default.mail.lifecycle.suspended','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lifecycle","type":"suspended","state":"suspended","attempt":0,"occurred_at_ms":1798791981253,"namespace":"default","lane":"mail","tags":{},"waitpoint":"approval","timeout_at_ms":null,"signal_id":null}');
INSERT INTO "relay_outbox" VALUES(19,'pending',0,0,NULL,NULL,NULL,1798791982859,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,NULL,'pending','orders.created','a','{"Tenant":"shop"}',X'00FF');
INSERT INTO "relay_outbox" VALUES(20,'pending',0,0,NULL,NULL,NULL,1798791982860,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,NULL,1577836800000,'due','orders.created',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(21,'pending',0,0,NULL,NULL,NULL,1798791982860,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'773bdfe8',NULL,'4ce09691b66a64773bdfe83e4815f363','executions.default.mail.lifecycle.created','execution:waiting',NULL,'{"execution_id":"waiting","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791982860,"namespace":"default","lane":"mail","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(22,'pending',0,0,NULL,NULL,NULL,1798791982865,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'ce364502',NULL,'37bbbe8fe64b79ce3645029ccc652a9c','executions.default.print.lifecycle.created','execution:abandoned',NULL,'{"execution_id":"abandoned","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798791982865,"namespace":"default","lane":"print","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(23,'pending',0,0,NULL,NULL,NULL,1798791982866,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,X'0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000',NULL,'400b0fa4',NULL,'7c2ba82e14c911400b0fa4575673f2b8','executions.default.print.lease.acquired','execution:abandoned',NULL,'{"execution_id":"abandoned","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798791982866,"namespace":"default","lane":"print","tags":{},"lease_id":"e13b3b09776d2dee0b0d950200000004","lease_epoch":1,"worker":"w","expires_at_ms":1798791982867}');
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
CREATE TABLE relay_source_gaps (
    source   INTEGER NOT NULL,
    last_id  INTEGER NOT NULL,
    first_id INTEGER NOT NULL,
    PRIMARY KEY (source, last_id)
) WITHOUT ROWID;
INSERT INTO "relay_source_gaps" VALUES(2,0,-9223372036854775807);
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
INSERT INTO "relay_source_rows" VALUES(1,1,'c1f6c26bc34809c66362d840525c08ec',0,'published',0,0,NULL,NULL,NULL,NULL,1798791982501,'ORDERS',3,NULL,0,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_source_rows" VALUES(1,2,'27ec2f19314abe534341ff08943f45f0',0,'pending',1,1,'no_stream','no stream takes late.job; create one, or add the subject to a stream',1798791982913,1798791982510,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_source_rows" VALUES(2,1,'c020d409af531481ca865c333791d718',0,'published',0,0,NULL,NULL,NULL,NULL,1798791982508,'ORDERS',5,NULL,0,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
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
INSERT INTO "relay_sources" VALUES(1,'jobs','{"table":"jobs","name":"jobs","subject":"topic","body":"payload","key":"account","status":"state","pending":"NEW","published":"SENT"}',X'{folder in hex}2F6170702E6462',1,'2dae9b8cb9718f42','["account", "id", "payload", "topic"]',-9223372036854775808,0,'["id", "topic", "payload", "account", "state"]',21,0);
INSERT INTO "relay_sources" VALUES(2,'audit','{"table":"audit","name":"audit","subject":"orders.audit.{action}"}',X'{folder in hex}2F6170702E6462',1,'8e50e6cc2ba38375','["action", "id"]',1,0,'["id", "action"]',22,0);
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
INSERT INTO "relay_streams" VALUES('ORDERS','{ORDERS created}',1,5,X'6330323064343039616635333134383163613836356333333337393164373138',1798791982508,0,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_streams" VALUES('WORK','{WORK created}',1,10,X'6137613235343636363163303461636564636334356136383963663765633562',1798791982509,0,0,0,NULL,NULL,NULL,NULL,NULL,NULL);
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
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audit',2);
INSERT INTO "sqlite_sequence" VALUES('relay_outbox',23);
INSERT INTO "sqlite_sequence" VALUES('relay_frames',3);
INSERT INTO "sqlite_sequence" VALUES('relay_deliveries',3);
COMMIT;
