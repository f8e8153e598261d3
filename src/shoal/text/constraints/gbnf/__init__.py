"""GBNF, translated to a Lark grammar that has the same language."""
