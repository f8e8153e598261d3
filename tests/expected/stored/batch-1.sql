PRAGMA application_id = 1399343714;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('seed','218904607239959');
INSERT INTO "facts" VALUES('kind','"requests"');
INSERT INTO "facts" VALUES('columns','["custom_id"]');
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "results" VALUES(1,200,'{"choices": [{"index": 0, "message": {"role": "assistant", "content": "kept"}, "finish_reason": "stop"}]}');
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
INSERT INTO "rows" VALUES(1,'a',NULL,'{"custom_id": "a"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "a"}], "regex": "7"}',NULL,X'');
INSERT INTO "rows" VALUES(2,'b',NULL,'{"custom_id": "b"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "b"}], "regex": "7"}',NULL,X'');
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
;
CREATE INDEX turns ON rows (turn);
COMMIT;
