"""Chat templates, histories, tool-call formats and reply parsing."""
