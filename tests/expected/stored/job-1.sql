PRAGMA application_id = 1399343714;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('given','{"the input": "1d102bc81ac3675f1f7539fe05a09aa6d3d1c64630c6e5d9345554b99f82920c", "--template": null, "--system": null, "--json-schema": {"const": 7}}');
INSERT INTO "facts" VALUES('seed','200694593930317');
INSERT INTO "facts" VALUES('kind','"table"');
INSERT INTO "facts" VALUES('columns','["n", "prompt"]');
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "results" VALUES(2,200,'{"choices": [{"index": 0, "message": {"role": "assistant", "content": "kept"}, "finish_reason": "stop"}]}');
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
INSERT INTO "rows" VALUES(2,NULL,NULL,'["1", "a"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "a"}]}',NULL,X'');
INSERT INTO "rows" VALUES(3,NULL,NULL,'["2", "b"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "b"}]}',NULL,X'');
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
;
CREATE INDEX turns ON rows (turn);
COMMIT;
