"""MOVED"""

from shoal.backends.openvino.requirements import requirements as prepare
