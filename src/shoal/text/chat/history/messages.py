"""MOVED"""

from shoal.text.chat.messages import normalise_message as normalised
