BEGIN TRANSACTION;
CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, topic, account, what);
INSERT INTO "events" VALUES(1,'orders.event','a','sent');
INSERT INTO "events" VALUES(3,'orders.*','c','dead');
INSERT INTO "events" VALUES(4,'orders.event','a','sent too');
INSERT INTO "events" VALUES(5,'orders.event','b','new');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',5);
COMMIT;
