PRAGMA application_id = 1399343714;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('given','{"the input": "9464ba2ba26aa269dbc985fbb9555aee90731a93a3af7efb18bda934fa2e2050", "--template": "Rate {review}", "--system": "Be brief", "--json-schema": null, "--max-tokens": 6}');
INSERT INTO "facts" VALUES('seed','235347309498815');
INSERT INTO "facts" VALUES('kind','"table"');
INSERT INTO "facts" VALUES('columns','["n", "Review"]');
INSERT INTO "facts" VALUES('model','{"the model": "b388d4f28e8cac8a7c291fcdd52481ac079e8eafc92cf1ee317f667c6ecdf650", "--backend": "cpu", "--quant": null, "--ctx-size": null, "--chat-template": null}');
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
INSERT INTO "results" VALUES(2,200,'{"id": "chatcmpl-8c1dbfa6d17b9203fdfc53d7", "object": "chat.completion", "created": 1798518974, "model": "tiny", "choices": [{"index": 0, "message": {"role": "assistant", "content": "Cp\ufffd\ufffd<"}, "logprobs": null, "finish_reason": "length"}], "usage": {"prompt_tokens": 47, "completion_tokens": 6, "total_tokens": 53, "prompt_tokens_details": {"cached_tokens": 16}}}');
INSERT INTO "results" VALUES(3,0,'{"error": {"message": "it has nothing in review", "type": "invalid_row"}}');
INSERT INTO "results" VALUES(4,200,'{"id": "chatcmpl-c93641cb94c72b1dbe9f5b90", "object": "chat.completion", "created": 1798518974, "model": "tiny", "choices": [{"index": 0, "message": {"role": "assistant", "content": "h]\ufffd\t\ufffdw"}, "logprobs": null, "finish_reason": "length"}], "usage": {"prompt_tokens": 47, "completion_tokens": 6, "total_tokens": 53, "prompt_tokens_details": {"cached_tokens": 0}}}');
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
INSERT INTO "rows" VALUES(2,NULL,NULL,'["1", "caf\u00e9"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate caf\u00e9"}]}',NULL,X'');
INSERT INTO "rows" VALUES(3,NULL,NULL,'["2", ""]','/v1/chat/completions','null','it has nothing in review',X'');
INSERT INTO "rows" VALUES(4,NULL,NULL,'["3", "row 3"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate row 3"}]}',NULL,X'');
INSERT INTO "rows" VALUES(5,NULL,NULL,'["4", "row 4"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate row 4"}]}',NULL,X'');
INSERT INTO "rows" VALUES(6,NULL,NULL,'["5", "row 5"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate row 5"}]}',NULL,X'');
INSERT INTO "rows" VALUES(7,NULL,NULL,'["6", "row 6"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate row 6"}]}',NULL,X'');
INSERT INTO "rows" VALUES(8,NULL,NULL,'["7", "row 7"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate row 7"}]}',NULL,X'');
INSERT INTO "rows" VALUES(9,NULL,NULL,'["8", "row 8"]','/v1/chat/completions','{"messages": [{"role": "user", "content": "Rate row 8"}]}',NULL,X'');
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
;
INSERT INTO "written" VALUES(X'8EDDFB45822483367BE553E4');
INSERT INTO "written" VALUES(X'C174933539AC4A84A0C92012');
INSERT INTO "written" VALUES(X'EAC7E3005C6A28B6D4D13E47');
CREATE INDEX turns ON rows (turn);
COMMIT;
