"""Jobs over sheets that are uploaded to a server: `file_job`, run on the server's own models."""
