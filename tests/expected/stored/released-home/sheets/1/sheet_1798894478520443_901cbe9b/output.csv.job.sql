PRAGMA application_id = 1399343714;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('given','{"the input": "e597a212d5090363711af9a550ef5a20257d9fe13e3564566871fdf77a449f4f", "--template": "Rate {text}", "--system": "Be brief", "--max-tokens": 3}');
INSERT INTO "facts" VALUES('seed','193712750398296');
INSERT INTO "facts" VALUES('kind','"table"');
INSERT INTO "facts" VALUES('columns','["n", "text"]');
INSERT INTO "facts" VALUES('model','{"the model": "b388d4f28e8cac8a7c291fcdd52481ac079e8eafc92cf1ee317f667c6ecdf650", "--backend": "cpu", "--quant": null, "--ctx-size": null, "--chat-template": null}');
INSERT INTO "facts" VALUES('running','[2, 0]');
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "results" VALUES(2,200,'{"id": "chatcmpl-59b0bf86c4440dacaf3059d9", "object": "chat.completion", "created": 1798894478, "model": "tiny", "system_fingerprint": "shoal-0.1.0", "choices": [{"index": 0, "message": {"role": "assistant", "content": "t\u0000!"}, "logprobs": null, "finish_reason": "length"}], "usage": {"prompt_tokens": 47, "completion_tokens": 3, "total_tokens": 50, "prompt_tokens_details": {"cached_tokens": 0}}}');
INSERT INTO "results" VALUES(4,0,'{"error": {"message": "it has nothing in text", "type": "invalid_row"}}');
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
INSERT INTO "rows" VALUES(2,NULL,NULL,'["1", "early"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate early"}]}',NULL,X'');
INSERT INTO "rows" VALUES(3,NULL,NULL,'["2", "late"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate late"}]}',NULL,X'');
INSERT INTO "rows" VALUES(4,NULL,NULL,'["3", ""]','/v1/chat/completions','null','it has nothing in text',X'');
INSERT INTO "rows" VALUES(5,NULL,NULL,'["4", "late too"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate late too"}]}',NULL,X'');
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
;
CREATE INDEX turns ON rows (turn);
COMMIT;
