"""MOVED"""

from shoal.text.chat.markers import common_prefix as common_prefix
