"""The prefix cache on disk, below the pages in memory."""
