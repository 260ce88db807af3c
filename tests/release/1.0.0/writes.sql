BEGIN IMMEDIATE;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('old-1', 'orders.old', 'one', 'old', NULL, NULL);
SAVEPOINT relay;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('old-2', 'orders.old', 'two', NULL, NULL, NULL);
RELEASE relay;
INSERT INTO relay_inbox (channel, message_id, expires_at_ms) VALUES ('old', 'old-1', 4951867375374)
ON CONFLICT DO NOTHING RETURNING 1;
SELECT channel, message_id FROM relay_inbox WHERE expires_at_ms < 1798267375374 LIMIT 2;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
INSERT INTO relay_executions (
    id, namespace, lane, priority, needs, timer_at_ms, deadline_at_ms,
    retries, retry_first_ms, retry_cap_ms, created_at_ms, updated_at_ms, tags
) VALUES (
    'old', 'default', 'old', 0, 'gpu ', iif(NULL > 1798267375379, NULL, NULL),
    NULL, 3, 1, 1, 1798267375379, 1798267375379, '{}'
)
ON CONFLICT (id) DO NOTHING
RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_execution_bodies (execution, payload) VALUES (5, x'696e');
INSERT INTO relay_execution_capabilities VALUES (5, 'gpu');
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('e14512425ac4d79f36d696a98e054506', 'executions.default.old.lifecycle.created', '{"execution_id":"old","kind":"lifecycle","type":"created","state":"waiting","attempt":0,"occurred_at_ms":1798267375379,"namespace":"default","lane":"old","tags":{},"priority":0,"capabilities":["gpu"],"due_at_ms":null,"deadline_at_ms":null}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
SELECT payload, result FROM relay_execution_bodies WHERE execution = 5;
SELECT capability FROM relay_execution_capabilities WHERE execution = 5 ORDER BY capability;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET priority = 5, updated_at_ms = 1798267375379
        WHERE seq = 5 AND state = 'waiting' AND attempt = 0 AND lease_epoch = 0
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('2bfc088f9761ecd25dc4eda0caf39234', 'executions.default.old.operator.priority_changed', '{"execution_id":"old","kind":"operator","type":"priority_changed","state":"waiting","attempt":0,"occurred_at_ms":1798267375379,"namespace":"default","lane":"old","tags":{},"priority":5,"previous_priority":0}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET 
    state = 'cancelled', finished_at_ms = 1798267375380, timer_at_ms = NULL, timer_set_at_ms = NULL,
    lease_id = iif(state = 'running', NULL, lease_id)
, updated_at_ms = 1798267375380
        WHERE seq = 5 AND state = 'waiting' AND attempt = 0 AND lease_epoch = 0
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('cd603ec4b4d68e8944d4c8c144bbc3cc', 'executions.default.old.completion.cancelled', '{"execution_id":"old","kind":"completion","type":"cancelled","state":"cancelled","attempt":0,"occurred_at_ms":1798267375380,"namespace":"default","lane":"old","tags":{},"previous_state":"waiting","reason":null}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET 
    state = 'waiting', attempt = attempt + 1, percent = NULL, message = NULL, finished_at_ms = NULL, retries_used = 0,
    waitpoint = NULL, resumed_by = NULL, deadline_at_ms = NULL
, updated_at_ms = 1798267375380
        WHERE seq = 5 AND state = 'cancelled' AND attempt = 0 AND lease_epoch = 0
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
UPDATE relay_execution_bodies SET result = NULL WHERE execution = 5 AND result IS NOT NULL;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('3fb82659f752d0179698f786725e646f', 'executions.default.old.operator.replayed', '{"execution_id":"old","kind":"operator","type":"replayed","state":"waiting","attempt":1,"occurred_at_ms":1798267375380,"namespace":"default","lane":"old","tags":{},"previous_state":"cancelled","deadline_at_ms":null}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT min(at_ms) FROM (
    SELECT min(timer_at_ms) AS at_ms FROM relay_executions INDEXED BY relay_executions_timed WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL
    UNION ALL SELECT min(deadline_at_ms) FROM relay_executions 
INDEXED BY relay_executions_deadline WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL

    UNION ALL SELECT 1798267375381 WHERE EXISTS (SELECT 1 
FROM relay_executions INDEXED BY relay_executions_timer_set
WHERE timer_set_at_ms > 1798267375381 + 1000
)
);
SELECT min(timer_at_ms) 
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND lane = 'old';
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = 'old' AND needs >= ''
  AND (deadline_at_ms IS NULL OR deadline_at_ms > 1798267375381)
ORDER BY needs, priority DESC, seq LIMIT 1;
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = 'old' AND needs >= 'gpu  '
  AND (deadline_at_ms IS NULL OR deadline_at_ms > 1798267375381)
ORDER BY needs, priority DESC, seq LIMIT 1;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE seq = 5;
UPDATE relay_executions SET 
    state = 'running', lease_epoch = lease_epoch + 1, lease_id = '95df76b4435cb52f0b5ebf0ffa401ce8', worker = 'w',
    started_at_ms = coalesce(started_at_ms, 1798267375381), timer_at_ms = 1798267405381, timer_set_at_ms = iif(1798267405381 IS NULL, NULL, 1798267375381)
, updated_at_ms = 1798267375381
        WHERE seq = 5 AND state = 'waiting' AND attempt = 1 AND lease_epoch = 0
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('dd5fb5847749c3684cd042b2e344471b', 'executions.default.old.lease.acquired', '{"execution_id":"old","kind":"lease","type":"acquired","state":"running","attempt":1,"occurred_at_ms":1798267375381,"namespace":"default","lane":"old","tags":{},"lease_id":"95df76b4435cb52f0b5ebf0ffa401ce8","lease_epoch":1,"worker":"w","expires_at_ms":1798267405381}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
SELECT payload FROM relay_execution_bodies WHERE execution = 5;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET 
    state = 'waiting', attempt = attempt + 1, percent = NULL, message = NULL, timer_at_ms = 1798267375382, timer_set_at_ms = iif(1798267375382 IS NULL, NULL, 1798267375381), retries_used = retries_used + 1,
    last_failure = 'once', lease_id = '95df76b4435cb52f0b5ebf0ffa401ce8'
, updated_at_ms = 1798267375381
        WHERE seq = 5 AND state = 'running' AND attempt = 1 AND lease_epoch = 1
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('5d172124c1d59a2bab3728e9c9b7c54e', 'executions.default.old.lease.released', '{"execution_id":"old","kind":"lease","type":"released","state":"waiting","attempt":1,"occurred_at_ms":1798267375381,"namespace":"default","lane":"old","tags":{},"lease_id":"95df76b4435cb52f0b5ebf0ffa401ce8","lease_epoch":1,"worker":"w","expires_at_ms":1798267405381}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('a1e8f2cc411812388953e22f87eedc98', 'executions.default.old.lifecycle.retrying', '{"execution_id":"old","kind":"lifecycle","type":"retrying","state":"waiting","attempt":2,"occurred_at_ms":1798267375381,"namespace":"default","lane":"old","tags":{},"reason":"once","due_at_ms":1798267375382}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT min(at_ms) FROM (
    SELECT min(timer_at_ms) AS at_ms FROM relay_executions INDEXED BY relay_executions_timed WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL
    UNION ALL SELECT min(deadline_at_ms) FROM relay_executions 
INDEXED BY relay_executions_deadline WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL

    UNION ALL SELECT 1798267375386 WHERE EXISTS (SELECT 1 
FROM relay_executions INDEXED BY relay_executions_timer_set
WHERE timer_set_at_ms > 1798267375386 + 1000
)
);
SELECT min(timer_at_ms) 
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND lane = 'old';
UPDATE relay_executions SET timer_at_ms = NULL, timer_set_at_ms = NULL
WHERE seq IN (SELECT seq 
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND lane = 'old'
 AND timer_at_ms <= 1798267375386 LIMIT 1000);
SELECT min(timer_at_ms) 
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND lane = 'old';
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = 'old' AND needs >= ''
  AND (deadline_at_ms IS NULL OR deadline_at_ms > 1798267375386)
ORDER BY needs, priority DESC, seq LIMIT 1;
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = 'old' AND needs >= 'gpu  '
  AND (deadline_at_ms IS NULL OR deadline_at_ms > 1798267375386)
ORDER BY needs, priority DESC, seq LIMIT 1;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE seq = 5;
UPDATE relay_executions SET 
    state = 'running', lease_epoch = lease_epoch + 1, lease_id = 'c3b87d87beb931181e1dc45eb1362758', worker = 'w',
    started_at_ms = coalesce(started_at_ms, 1798267375386), timer_at_ms = 1798267405386, timer_set_at_ms = iif(1798267405386 IS NULL, NULL, 1798267375386)
, updated_at_ms = 1798267375386
        WHERE seq = 5 AND state = 'waiting' AND attempt = 2 AND lease_epoch = 1
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('cf5f5c734f4729f9162ed8906ed72a2b', 'executions.default.old.lease.acquired', '{"execution_id":"old","kind":"lease","type":"acquired","state":"running","attempt":2,"occurred_at_ms":1798267375386,"namespace":"default","lane":"old","tags":{},"lease_id":"c3b87d87beb931181e1dc45eb1362758","lease_epoch":2,"worker":"w","expires_at_ms":1798267405386}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
SELECT payload FROM relay_execution_bodies WHERE execution = 5;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET state = 'suspended', waitpoint = 'approval', resumed_by = NULL, timer_at_ms = NULL, timer_set_at_ms = iif(NULL IS NULL, NULL, 1798267375387), updated_at_ms = 1798267375387
        WHERE seq = 5 AND state = 'running' AND attempt = 2 AND lease_epoch = 2
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
SELECT id FROM relay_execution_signals INDEXED BY relay_execution_signals_kept
WHERE execution = 5 AND waitpoint = 'approval' AND used = 0 ORDER BY seq LIMIT 1;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('64e9d92df70d15df643a75e656d9540d', 'executions.default.old.lease.released', '{"execution_id":"old","kind":"lease","type":"released","state":"suspended","attempt":2,"occurred_at_ms":1798267375387,"namespace":"default","lane":"old","tags":{},"lease_id":"c3b87d87beb931181e1dc45eb1362758","lease_epoch":2,"worker":"w","expires_at_ms":1798267405386}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('1317f6ecc2150e9477452b9110c7e750', 'executions.default.old.lifecycle.suspended', '{"execution_id":"old","kind":"lifecycle","type":"suspended","state":"suspended","attempt":2,"occurred_at_ms":1798267375387,"namespace":"default","lane":"old","tags":{},"waitpoint":"approval","timeout_at_ms":null,"signal_id":null}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
SELECT 1 FROM relay_execution_signals WHERE execution = 5 AND id = 'f70dad901de7dc48a46fd82cf6e6aa96';
INSERT INTO relay_execution_signals (execution, id, waitpoint, source, sent_at_ms, payload)
VALUES (5, 'f70dad901de7dc48a46fd82cf6e6aa96', 'approval', NULL, 1798267375388, x'796573');
UPDATE relay_execution_signals SET used = 1 WHERE execution = 5 AND id = 'f70dad901de7dc48a46fd82cf6e6aa96';
UPDATE relay_executions SET state = 'waiting', resumed_by = 'f70dad901de7dc48a46fd82cf6e6aa96', timer_at_ms = NULL, timer_set_at_ms = NULL, updated_at_ms = 1798267375388
        WHERE seq = 5 AND state = 'suspended' AND attempt = 2 AND lease_epoch = 2
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('13d0efd293b24ab7e065fb0badc49eca', 'executions.default.old.signal.delivered', '{"execution_id":"old","kind":"signal","type":"delivered","state":"waiting","attempt":2,"occurred_at_ms":1798267375388,"namespace":"default","lane":"old","tags":{},"resumed":true,"signal_id":"f70dad901de7dc48a46fd82cf6e6aa96","waitpoint":"approval","source":null}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT min(at_ms) FROM (
    SELECT min(timer_at_ms) AS at_ms FROM relay_executions INDEXED BY relay_executions_timed WHERE state <> 'waiting' AND timer_at_ms IS NOT NULL
    UNION ALL SELECT min(deadline_at_ms) FROM relay_executions 
INDEXED BY relay_executions_deadline WHERE deadline_at_ms IS NOT NULL AND finished_at_ms IS NULL

    UNION ALL SELECT 1798267375388 WHERE EXISTS (SELECT 1 
FROM relay_executions INDEXED BY relay_executions_timer_set
WHERE timer_set_at_ms > 1798267375388 + 1000
)
);
SELECT min(timer_at_ms) 
FROM relay_executions INDEXED BY relay_executions_delayed
WHERE state = 'waiting' AND timer_at_ms IS NOT NULL AND lane = 'old';
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = 'old' AND needs >= ''
  AND (deadline_at_ms IS NULL OR deadline_at_ms > 1798267375388)
ORDER BY needs, priority DESC, seq LIMIT 1;
SELECT needs, priority, seq FROM relay_executions INDEXED BY relay_executions_ready
WHERE state = 'waiting' AND timer_at_ms IS NULL AND lane = 'old' AND needs >= 'gpu  '
  AND (deadline_at_ms IS NULL OR deadline_at_ms > 1798267375388)
ORDER BY needs, priority DESC, seq LIMIT 1;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE seq = 5;
UPDATE relay_executions SET 
    state = 'running', lease_epoch = lease_epoch + 1, lease_id = '29e5e0121d635e31c1cbc3f930e228df', worker = 'w',
    started_at_ms = coalesce(started_at_ms, 1798267375388), timer_at_ms = 1798267405388, timer_set_at_ms = iif(1798267405388 IS NULL, NULL, 1798267375388)
, updated_at_ms = 1798267375388
        WHERE seq = 5 AND state = 'waiting' AND attempt = 2 AND lease_epoch = 2
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('62982747c19423d6383721b8b03e90c4', 'executions.default.old.lease.acquired', '{"execution_id":"old","kind":"lease","type":"acquired","state":"running","attempt":2,"occurred_at_ms":1798267375388,"namespace":"default","lane":"old","tags":{},"lease_id":"29e5e0121d635e31c1cbc3f930e228df","lease_epoch":3,"worker":"w","expires_at_ms":1798267405388}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
SELECT id, waitpoint, source, sent_at_ms, payload FROM relay_execution_signals
WHERE execution = 5 AND id = 'f70dad901de7dc48a46fd82cf6e6aa96';
SELECT payload FROM relay_execution_bodies WHERE execution = 5;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET timer_at_ms = 1798267405388, timer_set_at_ms = iif(1798267405388 IS NULL, NULL, 1798267375388), updated_at_ms = 1798267375388
        WHERE seq = 5 AND state = 'running' AND attempt = 2 AND lease_epoch = 3
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('8670750e7e3ad3e142aacd98e7624180', 'executions.default.old.lease.renewed', '{"execution_id":"old","kind":"lease","type":"renewed","state":"running","attempt":2,"occurred_at_ms":1798267375388,"namespace":"default","lane":"old","tags":{},"lease_id":"29e5e0121d635e31c1cbc3f930e228df","lease_epoch":3,"worker":"w","expires_at_ms":1798267405388}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET percent = coalesce(50, percent), message = coalesce(NULL, message), updated_at_ms = 1798267375389
        WHERE seq = 5 AND state = 'running' AND attempt = 2 AND lease_epoch = 3
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
SELECT id, last_ms, last_seq, permanent, appended, trimmed, appended_at_ms, frames_per_second FROM relay_frame_logs WHERE execution = 5 AND attempt = 2;
INSERT INTO relay_frame_logs (execution, attempt) VALUES (5, 2);
SELECT id, last_ms, last_seq, permanent, appended, trimmed, appended_at_ms, frames_per_second FROM relay_frame_logs WHERE execution = 5 AND attempt = 2;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('0ec4422b00cd9193da6fd3e312b64466', 'frames.default.old.old.2', x'6c696e65', 'frames:old:2', '{"Relay-Frame-Id":"1798267375389-0","Relay-Frame-Mode":"durable"}', NULL);
INSERT INTO relay_frames (log, ms, seq, mode, number, fields, payload) VALUES (2, 1798267375389, 0, 'durable', NULL, NULL, x'6c696e65');
UPDATE relay_frame_logs
SET last_ms = 1798267375389, last_seq = 0, permanent = 1, appended = 0,
    trimmed = 0, appended_at_ms = NULL, frames_per_second = 0.0
WHERE id = 2;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
SELECT id, last_ms, last_seq, permanent, appended, trimmed, appended_at_ms, frames_per_second FROM relay_frame_logs WHERE execution = 5 AND attempt = 2;
INSERT INTO relay_frames (log, ms, seq, mode, number, fields, payload) VALUES (2, 1798267375394, 0, 'best_effort', 1, NULL, x'746f6b656e');
UPDATE relay_frame_logs
SET last_ms = 1798267375394, last_seq = 0, permanent = 1, appended = 1,
    trimmed = 0, appended_at_ms = 1798267375394, frames_per_second = 0.0
WHERE id = 2;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
SELECT id, last_ms, last_seq, permanent, appended, trimmed, appended_at_ms, frames_per_second FROM relay_frame_logs WHERE execution = 5 AND attempt = 2;
SELECT version, document FROM relay_frame_summaries WHERE log = 2;
INSERT INTO relay_frame_summaries VALUES (2, 1, 1798267375395, 1798267375395, '{"pages":1}')
ON CONFLICT (log) DO UPDATE
SET version = 1, last_updated_at_ms = max(last_updated_at_ms, 1798267375395), document = '{"pages":1}';
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('46cf106e5b113ae063059dd0b546ba42', 'frames.default.old.old.2', x'7b227061676573223a317d', 'frames:old:2', '{"Relay-Frame-Id":"1798267375395-0","Relay-Frame-Mode":"summary","Relay-Summary-Version":"1"}', NULL);
INSERT INTO relay_frames (log, ms, seq, mode, number, fields, payload) VALUES (2, 1798267375395, 0, 'summary', NULL, NULL, x'7b227061676573223a317d');
UPDATE relay_frame_logs
SET last_ms = 1798267375395, last_seq = 0, permanent = 2, appended = 1,
    trimmed = 0, appended_at_ms = 1798267375394, frames_per_second = 0.0
WHERE id = 2;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
SELECT id, last_ms, last_seq, permanent, appended, trimmed, appended_at_ms, frames_per_second FROM relay_frame_logs WHERE execution = 5 AND attempt = 2;
SELECT version, document FROM relay_frame_summaries WHERE log = 2;
INSERT INTO relay_frame_summaries VALUES (2, 2, 1798267375395, 1798267375395, '{"pages":1,"words":2}')
ON CONFLICT (log) DO UPDATE
SET version = 2, last_updated_at_ms = max(last_updated_at_ms, 1798267375395), document = '{"pages":1,"words":2}';
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('8e5ba87d1b5c47cb24a483884bdd2a43', 'frames.default.old.old.2', x'7b22776f726473223a327d', 'frames:old:2', '{"Relay-Frame-Id":"1798267375395-1","Relay-Frame-Mode":"summary","Relay-Summary-Version":"2"}', NULL);
INSERT INTO relay_frames (log, ms, seq, mode, number, fields, payload) VALUES (2, 1798267375395, 1, 'summary', NULL, NULL, x'7b22776f726473223a327d');
UPDATE relay_frame_logs
SET last_ms = 1798267375395, last_seq = 1, permanent = 3, appended = 1,
    trimmed = 0, appended_at_ms = 1798267375394, frames_per_second = 0.0
WHERE id = 2;
COMMIT;
BEGIN IMMEDIATE;
UPDATE relay_lanes SET executions = 0 WHERE 0;
SELECT seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags FROM relay_executions WHERE id = 'old';
UPDATE relay_executions SET state = 'completed', finished_at_ms = 1798267375396, timer_at_ms = NULL, timer_set_at_ms = NULL, updated_at_ms = 1798267375396
        WHERE seq = 5 AND state = 'running' AND attempt = 2 AND lease_epoch = 3
        RETURNING seq, id, namespace, lane, state, attempt, priority, needs, timer_at_ms, deadline_at_ms, lease_epoch, lease_id, worker, retries, retries_used, retry_first_ms, retry_cap_ms, waitpoint, resumed_by, created_at_ms, updated_at_ms, started_at_ms, finished_at_ms, percent, message, last_failure, tags;
UPDATE relay_execution_bodies SET result = x'6f7574' WHERE execution = 5;
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('6b081963469fa04907f405b52da03236', 'executions.default.old.lease.released', '{"execution_id":"old","kind":"lease","type":"released","state":"completed","attempt":2,"occurred_at_ms":1798267375396,"namespace":"default","lane":"old","tags":{},"lease_id":"29e5e0121d635e31c1cbc3f930e228df","lease_epoch":3,"worker":"w","expires_at_ms":1798267405388}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
INSERT INTO relay_outbox (message_id, subject, body, key, headers, deliver_at_ms)
VALUES ('43ef6d841a01921a22c7f7163225989a', 'executions.default.old.completion.completed', '{"execution_id":"old","kind":"completion","type":"completed","state":"completed","attempt":2,"occurred_at_ms":1798267375396,"namespace":"default","lane":"old","tags":{}}', 'execution:old', NULL, NULL);
INSERT INTO relay_execution_events (outbox_id, execution_id, namespace, lane)
VALUES (last_insert_rowid(), 'old', 'default', 'old');
COMMIT;
