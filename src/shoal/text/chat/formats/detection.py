"""MOVED"""

from shoal.text.chat.detection import detect_format as detect_format
