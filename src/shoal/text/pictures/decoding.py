"""MOVED"""

from shoal.text.picture import decode as decode
