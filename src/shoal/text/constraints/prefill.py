"""Advances a grammar past the start of an answer, which the caller wrote."""

import re

import llguidance

from shoal.text.tokenizers.vocabulary import Vocabulary

# Its group is what stays: a string, even an unfinished one, and a last space after a comma or a colon.
_STRING_OR_SPACE = re.compile(r'("(?:\\.|[^"\\])*(?:"|\\?\Z)|(?<=[,:]) (?=\s*\Z))|\s', re.DOTALL)


def consume(
    prefill: str,
    matcher: llguidance.LLMatcher,
    tokenizer: llguidance.LLTokenizer,
    vocabulary: Vocabulary,
    *,
    is_json: bool,
) -> str | None:
    """The text that the grammar read, or None if the prefill starts to fit it and then doesn't."""
    texts = [prefill, prefill.lstrip()]
    if is_json:  # a prefill may lay its JSON out in any way, though the model may not
        texts.append(_STRING_OR_SPACE.sub(lambda found: found[1] or "", prefill))
    spellings = [(text, tokenizer.greedy_tokenize(text)) for text in texts]
    # The vocabulary's own encoding has the tokens that a grammar can name, but may add a space.
    encoded = vocabulary.encode(prefill, add_special=False)
    if b"".join(map(vocabulary.piece, encoded)) == prefill.encode():
        spellings.append((prefill, encoded))
    for text, tokens in spellings:
        if matcher.validate_tokens(tokens) == len(tokens):
            matcher.consume_tokens(tokens)
            return text
    # After a lead-in such as "Here it is:", the constrained text has yet to start.
    first = tokenizer.greedy_tokenize(prefill.lstrip()[:1])
    return None if matcher.validate_tokens(first) == len(first) else ""
