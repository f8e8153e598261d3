"""Where jobs and batches are kept, so that a crash loses nothing."""
