"""MOVED"""

from shoal.backends.cpu.recorded_bits import SAMPLE_MODELS as SAMPLE_MODELS
