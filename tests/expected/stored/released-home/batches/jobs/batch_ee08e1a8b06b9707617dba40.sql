PRAGMA application_id = 1399343714;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('seed','63480156131199');
INSERT INTO "facts" VALUES('key_name','"bob"');
INSERT INTO "facts" VALUES('kind','"requests"');
INSERT INTO "facts" VALUES('columns','["custom_id"]');
INSERT INTO "facts" VALUES('model','{"the model": "b388d4f28e8cac8a7c291fcdd52481ac079e8eafc92cf1ee317f667c6ecdf650", "--backend": "cpu", "--quant": null, "--ctx-size": null, "--chat-template": null}');
INSERT INTO "facts" VALUES('running','[1, 0]');
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "results" VALUES(1,200,'{"id": "chatcmpl-caa7c9fe9a38668465d3e5ed", "object": "chat.completion", "created": 1798894479, "model": "tiny", "system_fingerprint": "shoal-0.1.0", "choices": [{"index": 0, "message": {"role": "assistant", "content": "\ufffd\ufffdw"}, "logprobs": null, "finish_reason": "length"}], "usage": {"prompt_tokens": 24, "completion_tokens": 3, "total_tokens": 27, "prompt_tokens_details": {"cached_tokens": 16}}}');
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
INSERT INTO "rows" VALUES(1,'early',NULL,'{"custom_id": "early"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "early"}], "max_tokens": 3}',NULL,X'');
INSERT INTO "rows" VALUES(2,'late',NULL,'{"custom_id": "late"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "late"}], "max_tokens": 3}',NULL,X'');
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
;
CREATE INDEX turns ON rows (turn);
COMMIT;
