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
    events_seq     INTEGER NOT NULL,
    -- The highest sequence that an event up to there named, and no delivery had.
    passed_seq     INTEGER NOT NULL DEFAULT 0,
    -- The lowest sequence given to a delivery since. At or below passed_seq, events are read again.
    placed_seq     INTEGER
) WITHOUT ROWID;
INSERT INTO "relay_channel_cursors" VALUES('ORDERS','{RELAY_EVENTS_ORDERS created}',1,0,NULL);
CREATE TABLE relay_channels (
    name          TEXT PRIMARY KEY,
    stream        TEXT NOT NULL,
    -- A JSON array of subject patterns.
    patterns      TEXT NOT NULL,
    max_deliver   INTEGER NOT NULL,
    ack_wait_ms   INTEGER NOT NULL,
    resends       INTEGER NOT NULL,
    -- This database's name among those that share the consumer.
    member        TEXT NOT NULL,
    -- Tells the consumer from a later one of the same name.
    consumer      TEXT NOT NULL,
    -- Tracking began at this sequence, at this time.
    first_seq     INTEGER NOT NULL,
    began_at_ms   INTEGER NOT NULL,
    -- Sequences above survived_seq were handed out anew at this time, so older events are void.
    renumbered_ms INTEGER NOT NULL,
    survived_seq  INTEGER NOT NULL
) WITHOUT ROWID;
INSERT INTO "relay_channels" VALUES('billing','ORDERS','["orders.created"]',21,30000,1,'938d0e23002433ed','422382e5da08bf00',1,1798267369064,1798267369058,0);
INSERT INTO "relay_channels" VALUES('shipping','ORDERS','["orders.paid"]',21,30000,1,'938d0e23002433ed','50a346012cc2636e',1,1798267369488,1798267369482,0);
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
    updated_at_ms INTEGER NOT NULL
);
INSERT INTO "relay_deliveries" VALUES(1,1,'sent-1','billing','orders.created','created',0,NULL,NULL,1,NULL,NULL,1798267369582,1798267370235,1798267370235);
INSERT INTO "relay_deliveries" VALUES(2,2,'sent-2','billing','orders.created','created',0,NULL,NULL,5,NULL,NULL,1798267369582,1798267370235,1798267370235);
INSERT INTO "relay_deliveries" VALUES(3,3,'terminated','shipping','orders.paid','error',0,'the service terminated it',NULL,2,NULL,NULL,1798267369582,1798267370235,1798267373248);
CREATE TABLE relay_execution_bodies (
    execution INTEGER PRIMARY KEY,
    payload   BLOB NOT NULL,
    result    BLOB
);
INSERT INTO "relay_execution_bodies" VALUES(1,X'6669727374',X'FF');
INSERT INTO "relay_execution_bodies" VALUES(2,X'7365636F6E64',NULL);
INSERT INTO "relay_execution_bodies" VALUES(3,X'7468697264',NULL);
INSERT INTO "relay_execution_bodies" VALUES(4,X'666F75727468',NULL);
CREATE TABLE relay_execution_capabilities (
    execution  INTEGER NOT NULL,
    capability TEXT NOT NULL,
    PRIMARY KEY (execution, capability)
) WITHOUT ROWID;
INSERT INTO "relay_execution_capabilities" VALUES(2,'smtp');
CREATE TABLE relay_execution_events (
    outbox_id    INTEGER PRIMARY KEY,
    execution_id TEXT NOT NULL,
    namespace    TEXT NOT NULL,
    lane         TEXT NOT NULL
);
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
CREATE TABLE relay_execution_horizon (
    id        INTEGER PRIMARY KEY CHECK (id = 1),
    outbox_id INTEGER NOT NULL
);
INSERT INTO "relay_execution_horizon" VALUES(1,0);
CREATE TABLE relay_execution_signals (
    seq        INTEGER PRIMARY KEY,
    execution  INTEGER NOT NULL,
    id         TEXT NOT NULL,
    waitpoint  TEXT NOT NULL,
    used       INTEGER NOT NULL DEFAULT 0,
    sent_at_ms INTEGER NOT NULL,
    source     TEXT,
    payload    BLOB NOT NULL
);
CREATE TABLE relay_executions (
    seq             INTEGER PRIMARY KEY,
    id              TEXT NOT NULL,
    namespace       TEXT NOT NULL,
    lane            TEXT NOT NULL,
    state           TEXT NOT NULL DEFAULT 'waiting',
    attempt         INTEGER NOT NULL DEFAULT 0,
    priority        INTEGER NOT NULL,
    -- Its rows in relay_execution_capabilities as one sorted text, for the index that claim walks.
    needs           TEXT NOT NULL,
    -- When a waiting one is due, a running one's lease lapses, or a suspended one times out.
    timer_at_ms     INTEGER,
    -- Where that timer is a duration, when it began. One in the future shows a clock set back.
    timer_set_at_ms INTEGER,
    deadline_at_ms  INTEGER,
    lease_epoch     INTEGER NOT NULL DEFAULT 0,
    -- Random, because a rollback or a restore hands out the same epoch again. It stays when the
    -- holder gives the lease up, and is cleared when the lease is taken away.
    lease_id        TEXT,
    worker          TEXT,
    retries         INTEGER NOT NULL,
    retries_used    INTEGER NOT NULL DEFAULT 0,
    retry_first_ms  INTEGER NOT NULL,
    retry_cap_ms    INTEGER NOT NULL,
    -- Where it waits or last waited, and the signal that ended the wait: none after a timeout.
    waitpoint       TEXT,
    resumed_by      TEXT,
    created_at_ms   INTEGER NOT NULL,
    updated_at_ms   INTEGER NOT NULL,
    started_at_ms   INTEGER,
    finished_at_ms  INTEGER,
    percent         NUMERIC,
    message         TEXT,
    last_failure    TEXT,
    tags            TEXT NOT NULL
);
INSERT INTO "relay_executions" VALUES(1,'done','default','mail','completed',0,0,'',NULL,NULL,NULL,1,'c17dffbade5fb8bdbf317cc5d1d3fea0','w',3,0,1000,60000,NULL,NULL,1798267369582,1798267369583,1798267369583,1798267369583,NULL,NULL,NULL,'{"team":"shop"}');
INSERT INTO "relay_executions" VALUES(2,'suspended','default','mail','suspended',0,0,'smtp ',NULL,NULL,NULL,1,'f7d58f9c66735a65356cce7ca975a60b','w',3,0,1000,60000,'approval',NULL,1798267369584,1798267369585,1798267369584,NULL,50,'half',NULL,'{}');
INSERT INTO "relay_executions" VALUES(3,'waiting','default','mail','waiting',0,0,'',NULL,NULL,NULL,0,NULL,NULL,3,0,1000,60000,NULL,NULL,1798267373259,1798267373259,NULL,NULL,NULL,NULL,NULL,'{}');
INSERT INTO "relay_executions" VALUES(4,'abandoned','default','print','running',0,0,'',1798267373261,1798267373260,NULL,1,'52363e276c7eee777c5c5831f41c896e','w',3,0,1,1,NULL,NULL,1798267373260,1798267373260,1798267373260,NULL,NULL,NULL,NULL,'{}');
CREATE TABLE relay_frame_logs (
    id                INTEGER PRIMARY KEY,
    execution         INTEGER,
    attempt           INTEGER NOT NULL,
    last_ms           INTEGER NOT NULL DEFAULT 0,
    last_seq          INTEGER NOT NULL DEFAULT 0,
    permanent         INTEGER NOT NULL DEFAULT 0,
    -- Best-effort frames are numbered from 1. Those above `trimmed`, up to `appended`, remain.
    appended          INTEGER NOT NULL DEFAULT 0,
    trimmed           INTEGER NOT NULL DEFAULT 0,
    appended_at_ms    INTEGER,
    frames_per_second REAL NOT NULL DEFAULT 0
);
INSERT INTO "relay_frame_logs" VALUES(1,2,0,1798267369585,1,2,1,0,1798267369585,0.0);
CREATE TABLE relay_frame_summaries (
    log                 INTEGER PRIMARY KEY,
    version             INTEGER NOT NULL,
    first_updated_at_ms INTEGER NOT NULL,
    last_updated_at_ms  INTEGER NOT NULL,
    document            TEXT NOT NULL
);
INSERT INTO "relay_frame_summaries" VALUES(1,1,1798267369585,1798267369585,'{"pages":1}');
CREATE TABLE relay_frames (
    -- The daemon's cursor. With AUTOINCREMENT no trimming can bring a position back.
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    log      INTEGER NOT NULL,
    ms       INTEGER NOT NULL,
    seq      INTEGER NOT NULL,
    mode     TEXT NOT NULL,
    -- Of a best-effort frame alone.
    number   INTEGER,
    fields   TEXT,
    payload  BLOB NOT NULL
);
INSERT INTO "relay_frames" VALUES(1,1,1798267369584,0,'durable',NULL,'{"Level":"info"}',X'6C696E652031');
INSERT INTO "relay_frames" VALUES(2,1,1798267369585,0,'summary',NULL,NULL,X'7B227061676573223A317D');
INSERT INTO "relay_frames" VALUES(3,1,1798267369585,1,'best_effort',1,NULL,X'FF');
CREATE TABLE relay_inbox (
    channel       TEXT NOT NULL,
    message_id    TEXT NOT NULL,
    expires_at_ms INTEGER NOT NULL,
    PRIMARY KEY (channel, message_id)
) WITHOUT ROWID;
CREATE TABLE relay_lanes (
    lane       TEXT NOT NULL,
    state      TEXT NOT NULL,
    executions INTEGER NOT NULL,
    PRIMARY KEY (lane, state)
) WITHOUT ROWID;
INSERT INTO "relay_lanes" VALUES('mail','completed',1);
INSERT INTO "relay_lanes" VALUES('mail','running',0);
INSERT INTO "relay_lanes" VALUES('mail','suspended',1);
INSERT INTO "relay_lanes" VALUES('mail','waiting',1);
INSERT INTO "relay_lanes" VALUES('print','running',1);
INSERT INTO "relay_lanes" VALUES('print','waiting',0);
CREATE TABLE relay_meta (
    id             INTEGER PRIMARY KEY CHECK (id = 1),
    format_version INTEGER NOT NULL,
    -- Raised by every operator's change: the daemon then forgets what it remembers and reads again.
    epoch          INTEGER NOT NULL DEFAULT 0,
    paused         INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "relay_meta" VALUES(1,1,2,0);
CREATE TABLE relay_outbox (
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
INSERT INTO "relay_outbox" VALUES(1,'published',0,0,NULL,NULL,1798267369582,1798267370138,NULL,'ORDERS',1,NULL,NULL,NULL,'sent-1','orders.created','a','{"Tenant":"shop"}','{}');
INSERT INTO "relay_outbox" VALUES(2,'published',0,0,NULL,NULL,1798267369582,1798267370140,NULL,'ORDERS',5,NULL,NULL,NULL,'sent-2','orders.created','a',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(3,'published',0,0,NULL,NULL,1798267369582,1798267370138,NULL,'ORDERS',2,NULL,NULL,NULL,'terminated','orders.paid',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(4,'pending',4,4,'no stream takes late.order; create one, or add the subject to a stream',1798267376373,1798267369582,NULL,1798267372942,NULL,NULL,NULL,NULL,NULL,'failing','late.order','b',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(5,'pending',0,0,NULL,NULL,1798267369582,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'behind-failing','orders.created','b',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(6,'dead',1,0,'subject contains ''*''; use no spaces, control characters or wildcards',NULL,1798267369582,NULL,1798267370129,NULL,NULL,NULL,NULL,NULL,'dead','orders.*','c',NULL,NULL);
INSERT INTO "relay_outbox" VALUES(7,'pending',0,0,NULL,NULL,1798267369582,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'behind-dead','orders.created','c',NULL,'{}');
INSERT INTO "relay_outbox" VALUES(8,'pending',0,0,NULL,NULL,1798267369582,NULL,NULL,NULL,NULL,NULL,NULL,7258118400000,'delayed','orders.created',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(9,'published',0,0,NULL,NULL,1798267369583,1798267370138,NULL,'WORK',1,NULL,NULL,NULL,'31da6e5213ec6e231b3b5b718c71f055','executions.default.mail.lifecycle.created','execution:done',NULL,'{"execution_id":"done","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798267369582,"namespace":"default","lane":"mail","tags":{"team":"shop"},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(10,'published',0,0,NULL,NULL,1798267369583,1798267370140,NULL,'WORK',4,NULL,NULL,NULL,'9aebbe8b25000f8407953ec9459b7854','executions.default.mail.lease.acquired','execution:done',NULL,'{"execution_id":"done","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798267369583,"namespace":"default","lane":"mail","tags":{"team":"shop"},"lease_id":"c17dffbade5fb8bdbf317cc5d1d3fea0","lease_epoch":1,"worker":"w","expires_at_ms":1798267399583}');
INSERT INTO "relay_outbox" VALUES(11,'published',0,0,NULL,NULL,1798267369584,1798267370141,NULL,'WORK',7,NULL,NULL,NULL,'8ae5117443821d0855a33c1161134815','executions.default.mail.lease.released','execution:done',NULL,'{"execution_id":"done","kind":"lease","type":"released","state":"completed","attempt":0,"occurred_at_ms":1798267369583,"namespace":"default","lane":"mail","tags":{"team":"shop"},"lease_id":"c17dffbade5fb8bdbf317cc5d1d3fea0","lease_epoch":1,"worker":"w","expires_at_ms":1798267399583}');
INSERT INTO "relay_outbox" VALUES(12,'published',0,0,NULL,NULL,1798267369584,1798267370142,NULL,'WORK',9,NULL,NULL,NULL,'f246b3d5979b3a929cdb4d9b200ff40c','executions.default.mail.completion.completed','execution:done',NULL,'{"execution_id":"done","kind":"completion","type":"completed","state":"completed","attempt":0,"occurred_at_ms":1798267369583,"namespace":"default","lane":"mail","tags":{"team":"shop"}}');
INSERT INTO "relay_outbox" VALUES(13,'published',0,0,NULL,NULL,1798267369584,1798267370138,NULL,'WORK',2,NULL,NULL,NULL,'8fb43ffdcca56b172357c14814c02dd6','executions.default.mail.lifecycle.created','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798267369584,"namespace":"default","lane":"mail","tags":{},"priority":0,"capabilities":["smtp"],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(14,'published',0,0,NULL,NULL,1798267369584,1798267370140,NULL,'WORK',5,NULL,NULL,NULL,'fc5eef9f161e5884543131c18cdd297d','executions.default.mail.lease.acquired','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798267369584,"namespace":"default","lane":"mail","tags":{},"lease_id":"f7d58f9c66735a65356cce7ca975a60b","lease_epoch":1,"worker":"w","expires_at_ms":1798267399584}');
INSERT INTO "relay_outbox" VALUES(15,'published',0,0,NULL,NULL,1798267369584,1798267370138,NULL,'WORK',3,NULL,NULL,NULL,'62eef5fb2f46217fb81f171bf9a9eed1','frames.default.mail.suspended.0','frames:suspended:0','{"Relay-Frame-Id":"1798267369584-0","Relay-Frame-Mode":"durable","Level":"info"}',X'6C696E652031');
INSERT INTO "relay_outbox" VALUES(16,'published',0,0,NULL,NULL,1798267369585,1798267370140,NULL,'WORK',6,NULL,NULL,NULL,'3f672f4c7c622d0a5c4addc44dc49add','frames.default.mail.suspended.0','frames:suspended:0','{"Relay-Frame-Id":"1798267369585-0","Relay-Frame-Mode":"summary","Relay-Summary-Version":"1"}',X'7B227061676573223A317D');
INSERT INTO "relay_outbox" VALUES(17,'published',0,0,NULL,NULL,1798267369585,1798267370141,NULL,'WORK',8,NULL,NULL,NULL,'04eefe6437e0317ac9570958d6e27a30','executions.default.mail.lease.released','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lease","type":"released","state":"suspended","attempt":0,"occurred_at_ms":1798267369585,"namespace":"default","lane":"mail","tags":{},"lease_id":"f7d58f9c66735a65356cce7ca975a60b","lease_epoch":1,"worker":"w","expires_at_ms":1798267399584}');
INSERT INTO "relay_outbox" VALUES(18,'published',0,0,NULL,NULL,1798267369585,1798267370142,NULL,'WORK',10,NULL,NULL,NULL,'619691abcb5c4aa3011b126382bf73b5','executions.default.mail.lifecycle.suspended','execution:suspended',NULL,'{"execution_id":"suspended","kind":"lifecycle","type":"suspended","state":"suspended","attempt":0,"occurred_at_ms":1798267369585,"namespace":"default","lane":"mail","tags":{},"waitpoint":"approval","timeout_at_ms":null,"signal_id":null}');
INSERT INTO "relay_outbox" VALUES(19,'pending',0,0,NULL,NULL,1798267373259,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'pending','orders.created','a','{"Tenant":"shop"}',X'00FF');
INSERT INTO "relay_outbox" VALUES(20,'pending',0,0,NULL,NULL,1798267373259,NULL,NULL,NULL,NULL,NULL,NULL,1577836800000,'due','orders.created',NULL,NULL,'{}');
INSERT INTO "relay_outbox" VALUES(21,'pending',0,0,NULL,NULL,1798267373259,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'0b905543ccd5b18ee39fa2a3a3496d0c','executions.default.mail.lifecycle.created','execution:waiting',NULL,'{"execution_id":"waiting","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798267373259,"namespace":"default","lane":"mail","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(22,'pending',0,0,NULL,NULL,1798267373260,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'cafec0f78fb6b54c3187a78e84818393','executions.default.print.lifecycle.created','execution:abandoned',NULL,'{"execution_id":"abandoned","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798267373260,"namespace":"default","lane":"print","tags":{},"priority":0,"capabilities":[],"due_at_ms":null,"deadline_at_ms":null}');
INSERT INTO "relay_outbox" VALUES(23,'pending',0,0,NULL,NULL,1798267373262,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'28136b7117f2c050fc0ee2935166f828','executions.default.print.lease.acquired','execution:abandoned',NULL,'{"execution_id":"abandoned","kind":"lease","type":"acquired","state":"running","attempt":0,"occurred_at_ms":1798267373260,"namespace":"default","lane":"print","tags":{},"lease_id":"52363e276c7eee777c5c5831f41c896e","lease_epoch":1,"worker":"w","expires_at_ms":1798267373261}');
CREATE TABLE relay_source_rows (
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
INSERT INTO "relay_source_rows" VALUES(1,1,'18029e1badb111a9e75fda57c12d10ad',0,'published',0,0,NULL,NULL,NULL,1798267370139,'ORDERS',3,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_source_rows" VALUES(1,2,'11161b1d8f3e21b9fea2c0b43bdd106c',0,'pending',4,4,'no stream takes late.job; create one, or add the subject to a stream',1798267376038,1798267372894,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "relay_source_rows" VALUES(2,1,'c063b546af731434768f1c4dc817ad77',0,'published',0,0,NULL,NULL,NULL,1798267370139,'ORDERS',4,NULL,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE relay_sources (
    id         INTEGER PRIMARY KEY,
    name       TEXT NOT NULL UNIQUE,
    mapping    TEXT NOT NULL,
    database   BLOB NOT NULL,
    served     INTEGER NOT NULL DEFAULT 1,
    -- A row's digest is made from the salt and from these columns, a JSON array.
    salt       TEXT NOT NULL,
    digested   TEXT NOT NULL,
    -- For a table that is not marked: each row up to this id is finished, or has a note.
    cursor     INTEGER NOT NULL,
    -- How often its ids have gone back. New notes start from this.
    generation INTEGER NOT NULL DEFAULT 0
);
INSERT INTO "relay_sources" VALUES(1,'jobs','{"table":"jobs","name":"jobs","subject":"topic","body":"payload","key":"account","status":"state","pending":"NEW","published":"SENT"}',X'{folder in hex}2F6170702E6462',1,'022e5628f59f938b','["account", "id", "payload", "topic"]',-9223372036854775808,0);
INSERT INTO "relay_sources" VALUES(2,'audit','{"table":"audit","name":"audit","subject":"orders.audit.{action}"}',X'{folder in hex}2F6170702E6462',1,'a422c8149db0305d','["action", "id"]',1,0);
CREATE TABLE relay_stream_losses (
    id            INTEGER PRIMARY KEY,
    stream        TEXT NOT NULL,
    kind          TEXT NOT NULL,
    survived_seq  INTEGER NOT NULL,
    noticed_at_ms INTEGER NOT NULL
);
CREATE TABLE relay_streams (
    name     TEXT PRIMARY KEY,
    created  TEXT,
    last_seq INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
INSERT INTO "relay_streams" VALUES('ORDERS','{ORDERS created}',5);
INSERT INTO "relay_streams" VALUES('WORK','{WORK created}',10);
CREATE INDEX relay_outbox_pending ON relay_outbox (id) WHERE status = 'pending';
CREATE INDEX relay_outbox_dead ON relay_outbox (id) WHERE status = 'dead';
CREATE INDEX relay_source_rows_pending ON relay_source_rows (source, id)
WHERE status = 'pending';
CREATE INDEX relay_source_rows_dead ON relay_source_rows (source, id)
WHERE status = 'dead' OR status = 'discarded';
CREATE UNIQUE INDEX relay_executions_id ON relay_executions (id);
CREATE INDEX relay_executions_ready
    ON relay_executions (lane, needs, priority DESC, seq, deadline_at_ms)
    WHERE state = 'waiting' AND timer_at_ms IS NULL;
CREATE INDEX relay_executions_delayed ON relay_executions (lane, timer_at_ms)
    WHERE state = 'waiting' AND timer_at_ms IS NOT NULL;
CREATE INDEX relay_executions_timed ON relay_executions (timer_at_ms)
    WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL;
CREATE INDEX relay_executions_timer_set ON relay_executions (timer_set_at_ms)
    WHERE timer_set_at_ms IS NOT NULL;
CREATE INDEX relay_executions_deadline ON relay_executions (deadline_at_ms)
    WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL;
CREATE INDEX relay_executions_finished ON relay_executions (finished_at_ms)
    WHERE finished_at_ms IS NOT NULL;
CREATE UNIQUE INDEX relay_execution_signals_id
    ON relay_execution_signals (execution, id);
CREATE INDEX relay_execution_signals_kept
    ON relay_execution_signals (execution, waitpoint) WHERE used = 0;
CREATE TRIGGER relay_executions_added AFTER INSERT ON relay_executions
BEGIN
    INSERT INTO relay_lanes VALUES (new.lane, new.state, 1)
        ON CONFLICT (lane, state) DO UPDATE SET executions = executions + 1;
END;
CREATE TRIGGER relay_executions_moved AFTER UPDATE OF lane, state ON relay_executions
BEGIN
    UPDATE relay_lanes SET executions = executions - 1 WHERE lane = old.lane AND state = old.state;
    INSERT INTO relay_lanes VALUES (new.lane, new.state, 1)
        ON CONFLICT (lane, state) DO UPDATE SET executions = executions + 1;
END;
CREATE TRIGGER relay_executions_removed AFTER DELETE ON relay_executions
BEGIN
    UPDATE relay_lanes SET executions = executions - 1 WHERE lane = old.lane AND state = old.state;
    DELETE FROM relay_execution_bodies WHERE execution = old.seq;
    DELETE FROM relay_execution_capabilities WHERE execution = old.seq;
    DELETE FROM relay_execution_signals WHERE execution = old.seq;
    UPDATE relay_frame_logs SET execution = NULL WHERE execution = old.seq;
END;
CREATE INDEX relay_execution_events_execution
    ON relay_execution_events (execution_id);
CREATE TRIGGER relay_execution_event_removed AFTER DELETE ON relay_outbox
WHEN old.id IN (SELECT outbox_id FROM relay_execution_events)
BEGIN
    DELETE FROM relay_execution_events WHERE outbox_id = old.id;
    UPDATE relay_execution_horizon SET outbox_id = old.id WHERE outbox_id < old.id;
END;
CREATE UNIQUE INDEX relay_frame_logs_attempt ON relay_frame_logs (execution, attempt);
CREATE UNIQUE INDEX relay_frames_id ON relay_frames (log, ms, seq);
CREATE INDEX relay_frames_best_effort ON relay_frames (log, number)
    WHERE number IS NOT NULL;
CREATE UNIQUE INDEX relay_deliveries_row ON relay_deliveries (outbox_id, channel);
CREATE INDEX relay_deliveries_seq ON relay_deliveries (stream_seq, channel);
CREATE INDEX relay_deliveries_resent ON relay_deliveries (channel, resend_seq)
    WHERE resend_id IS NOT NULL AND status <> 'acked';
CREATE INDEX relay_deliveries_unsettled
    ON relay_deliveries (channel, status, stream_seq) WHERE status = 'created' OR status = 'error';
CREATE INDEX relay_deliveries_execution ON relay_deliveries (execution_id)
    WHERE execution_id IS NOT NULL;
CREATE TRIGGER relay_deliveries_prune AFTER DELETE ON relay_outbox
BEGIN
    DELETE FROM relay_deliveries WHERE outbox_id = OLD.id;
END;
CREATE INDEX relay_inbox_expiry ON relay_inbox (expires_at_ms);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('audit',2);
INSERT INTO "sqlite_sequence" VALUES('relay_outbox',23);
INSERT INTO "sqlite_sequence" VALUES('relay_frames',3);
INSERT INTO "sqlite_sequence" VALUES('relay_deliveries',3);
COMMIT;
