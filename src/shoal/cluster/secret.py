"""MOVED"""

from shoal.cluster.control.bootstrap.handshake import read_token as read_token
