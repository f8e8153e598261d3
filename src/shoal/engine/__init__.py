"""Runs one model: plans its load, loads it, schedules its requests and steps them."""
