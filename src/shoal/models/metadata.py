"""MOVED"""

from shoal.models.building.metadata import CheckpointConfig as Config
