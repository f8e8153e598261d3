"""Grammars that enforce tool calls and constrained answers in a model's own format, after any reasoning."""
