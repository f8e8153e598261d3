"""MOVED"""

from shoal.backends.cpu.recorder import Recorder as Recorder
