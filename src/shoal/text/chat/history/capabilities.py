"""MOVED"""

from shoal.text.chat.capabilities import capabilities_of as capabilities_of
