"""MOVED"""

from shoal.text.chat.capabilities import can_think as can_think
