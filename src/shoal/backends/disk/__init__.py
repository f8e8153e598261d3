"""The prefix cache on disk, a tier below the pages in memory."""
