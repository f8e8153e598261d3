"""MOVED"""

from shoal.backends.cpu.recorded_bits import RECORDED as RECORDED
from shoal.backends.cpu.recorded_bits import computed_bits as computed_bits
