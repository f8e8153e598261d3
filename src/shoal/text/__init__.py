"""Between text and tokens: tokenizers, chat templates, detokenising, grammars and reply parsers."""
