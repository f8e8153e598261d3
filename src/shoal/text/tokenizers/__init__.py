"""Vocabularies, tokenising and detokenising."""
