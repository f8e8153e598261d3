"""The jobs that a server runs: OpenAI's batches, and the dashboard's sheets."""
