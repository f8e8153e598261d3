"""Cuts a model into the shards of a tensor split. Only outputs are divided, never a sum, so the bits stay the same."""

from shoal.models.sharding.model import shard_model

__all__ = ["shard_model"]
