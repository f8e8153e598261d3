"""Constrained decoding: JSON schemas, regexes and GBNF."""
