PRAGMA application_id = 1399346022;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE objects (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, value TEXT NOT NULL);
INSERT INTO "objects" VALUES(1,'file-1','{"id": "file-1", "object": "file", "created_at": 1798203592, "bytes": 182, "filename": "in.jsonl", "purpose": "batch", "status": "processed", "expires_at": null}');
INSERT INTO "objects" VALUES(2,'batch_1','{"id": "batch_1", "object": "batch", "endpoint": "/v1/chat/completions", "input_file_id": "file-1", "completion_window": "24h", "metadata": null, "status": "validating", "created_at": 1798203592, "request_counts": {"total": 2, "completed": 0, "failed": 0}, "model": "tiny", "errors": null, "output_file_id": null, "error_file_id": null, "in_progress_at": null, "finalizing_at": null, "completed_at": null, "failed_at": null, "cancelling_at": null, "cancelled_at": null, "expired_at": null, "expires_at": null}');
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('objects',2);
COMMIT;
