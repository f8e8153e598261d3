"""MOVED"""

from shoal.models.building.rope import read_rope as read_rope
