"""MOVED"""

from shoal.models.spec import DEFAULT_INSTRUCTION as DEFAULT_INSTRUCTION
from shoal.models.spec import Classify as Classify
from shoal.models.spec import PooledEmbedding as Pool
from shoal.models.spec import PoolingMode as PoolingMode
from shoal.models.spec import Sample as Sample
