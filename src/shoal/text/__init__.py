"""Converts between text and tokens: tokenizers, chat templates, pictures, grammars and reply parsers."""
