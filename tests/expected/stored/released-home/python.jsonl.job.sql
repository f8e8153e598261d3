PRAGMA application_id = 1399343714;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('given','{"the input": "faac96e8d761c2eeccfe0e0fd9cc1dda", "--template": null, "--max-tokens": 4, "--seed": 18446744073709551615, "--logit-bias": {"97": false, "98": 2.0}, "--repetition-penalty": 2.0, "--stop": ["zz"], "--repeat-last-n": 3}');
INSERT INTO "facts" VALUES('seed','27285976153309');
INSERT INTO "facts" VALUES('kind','"typed"');
INSERT INTO "facts" VALUES('columns','["prompt"]');
INSERT INTO "facts" VALUES('model','{"the model": "b388d4f28e8cac8a7c291fcdd52481ac079e8eafc92cf1ee317f667c6ecdf650", "--backend": "cpu", "--quant": null, "--kv-type": "q8_0", "--ctx-size": null, "--chat-template": null}');
INSERT INTO "facts" VALUES('running','null');
INSERT INTO "facts" VALUES('row_seconds','0.015232581999953254');
INSERT INTO "facts" VALUES('has_cut_off','true');
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "results" VALUES(1,200,'{"id": "chatcmpl-dc0600e33e412bc8016530db", "object": "chat.completion", "created": 1798894477, "model": "tiny", "system_fingerprint": "shoal-0.1.0", "choices": [{"index": 0, "message": {"role": "assistant", "content": "\ufffd\ufffd\ufffd}"}, "logprobs": null, "finish_reason": "length"}], "usage": {"prompt_tokens": 20, "completion_tokens": 4, "total_tokens": 24, "prompt_tokens_details": {"cached_tokens": 0}}}');
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
INSERT INTO "rows" VALUES(1,NULL,NULL,'{"prompt": "a"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "a"}]}',NULL,X'');
INSERT INTO "rows" VALUES(2,NULL,NULL,'{"prompt": "b"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "b"}]}',NULL,X'');
INSERT INTO "rows" VALUES(3,NULL,NULL,'{"prompt": "c"}','/v1/chat/completions','{"messages": [{"role": "user", "content": "c"}]}',NULL,X'');
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
;
INSERT INTO "written" VALUES(X'B892D4C4F149AABA749B53C0');
CREATE INDEX turns ON rows (turn);
COMMIT;
