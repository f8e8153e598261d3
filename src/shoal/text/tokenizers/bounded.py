"""MOVED"""

from shoal.text.tokenizers.vocabulary import MAX_COUNTED_TOKENS as MAX_COUNTED_TOKENS
from shoal.text.tokenizers.vocabulary import first_tokens as first_tokens
from shoal.text.tokenizers.vocabulary import tokens_within as tokens_within
