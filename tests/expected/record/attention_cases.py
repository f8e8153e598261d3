"""Families whose every mixer is attention."""

CASES = {}
PUBLISHED = {}
