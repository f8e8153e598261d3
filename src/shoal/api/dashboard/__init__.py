"""The dashboard's files and routes. Only the dashboard itself may rely on these."""
