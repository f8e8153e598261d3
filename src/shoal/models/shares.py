"""MOVED"""

from shoal.models.sharding import Division as Division
from shoal.models.sharding import Shard as Shard
from shoal.models.sharding import ShardedModel as ShardedModel
from shoal.models.sharding import SplitLinear as SplitLinear
from shoal.models.sharding import SplitLowRank as SplitLowRank
from shoal.models.sharding import SplitNorm as SplitNorm
